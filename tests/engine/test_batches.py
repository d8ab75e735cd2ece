import itertools

import mlx.core as mx
import pytest
from support.doubles import spy_on_passes
from support.tiny import random_tokens

from drafters import ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec import FixedGate, Gate, generate, generate_batch, load_target
from specdec.engine import Engine, Request
from specdec.sampling import Sampling

pytestmark = pytest.mark.slow_on_stock

REQUESTS = [
    Request(
        random_tokens(length, seed=length),
        max_tokens,
        Sampling(temperature=length % 2, repetition_penalty=1 + length % 3 / 2),
        end_tokens=[5],
    )
    for length, max_tokens in [(3, 20), (40, 7), (1, 0), (17, 1), (9, 30), (33, 12), (8, 25)]
]


class OwnWidthGate(Gate):
    """Gives each sequence a different width, and notes the prompt rows that it is told of."""

    def __init__(self):
        super().__init__(4)
        self.widths, self.prompt_rows = itertools.cycle([3, 0, 1, 4]), set()

    def start(self):
        return next(self.widths)

    def plan(self, situation):
        self.prompt_rows.add(situation.prompt_rows)
        return [candidate.state for candidate in situation.candidates]


def outcomes(results):
    return [(result.tokens, result.text, result.finish_reason) for result in results]


@pytest.mark.parametrize("batch_size", [2, 3, 16])
@pytest.mark.parametrize("kind", ["none", "ngram", "model", "synthetic"])
def test_each_sequence_gets_its_single_runs_tokens(target, relative, batch_size, kind):
    drafters = {"ngram": NgramDrafter(1), "model": ModelDrafter(relative)}
    drafter = (drafters | {"synthetic": SyntheticDrafter()}).get(kind)
    engine = Engine(target, drafter, OwnWidthGate(), batch_size=batch_size, prefill_chunk=16)
    assert outcomes(engine.generate(REQUESTS)) == outcomes(
        Engine(target, batch_size=1).generate(REQUESTS)
    )


def test_every_family_is_bit_identical_in_a_batch(family, native_path):
    target = load_target(family, weights="q4", kernels=native_path)
    engine = Engine(target, SyntheticDrafter(0.7), OwnWidthGate(), batch_size=3, prefill_chunk=16)
    assert outcomes(engine.generate(REQUESTS)) == outcomes(
        Engine(target, batch_size=1).generate(REQUESTS)
    )


def test_prompt_plain_and_verify_rows_share_a_pass(target, monkeypatch):
    class Guesser(NgramDrafter):
        def propose(self, state, width):
            return type(super().propose(state, width))([1] * width)

    passes, gate = spy_on_passes(monkeypatch, target), OwnWidthGate()
    requests = [Request([1, 2], n, end_tokens=[]) for n in (20, 20, 2)] + [Request([3] * 11, 2)]
    Engine(target, Guesser(), gate, batch_size=3).generate(requests)
    assert passes[:3] == [[2, 2, 2], [4, 1, 1], [4, 1, 11]]  # the fourth enters as the third ends
    assert gate.prompt_rows == {0, 11}


def test_a_pass_never_holds_more_than_a_chunk_of_prompts(target, monkeypatch):
    passes = spy_on_passes(monkeypatch, target)
    requests = [Request(random_tokens(50, seed), 1) for seed in range(4)]
    Engine(target, batch_size=4, prefill_chunk=16).generate(requests)
    assert max(map(sum, passes)) == 16


def test_a_model_drafts_for_the_whole_batch_in_each_step(target, relative, monkeypatch):
    engine = Engine(target, drafter := ModelDrafter(relative), FixedGate(2), batch_size=3)
    steps = spy_on_passes(monkeypatch, drafter.model)
    engine.generate([Request([i, 2], 9, end_tokens=[]) for i in range(3)])
    assert steps[:2] == [[3, 3, 3], [1, 1, 1]]


@pytest.mark.parametrize("drafter", [None, NgramDrafter(1)], ids=["plain", "ngram"])
def test_the_sequences_times_add_up_to_the_clock(target, monkeypatch, drafter):
    now, forward = [0.0], target.forward

    def slow_forward(batch, taps=()):
        now[0] += 1
        return forward(batch, taps)

    monkeypatch.setattr(target, "forward", slow_forward)
    monkeypatch.setattr("specdec.engine.timing.perf_counter", lambda: now[0])
    results = Engine(target, drafter, FixedGate(2), batch_size=3).generate(REQUESTS)
    assert sum(r.prefill_seconds + r.decode_seconds for r in results) == pytest.approx(now[0])

    # The second prompt is read between the first one's three chunks.
    engine = Engine(target, drafter, FixedGate(2), batch_size=2, prefill_chunk=4)
    results = engine.generate([Request([1] * 12, 1), Request([2] * 4, 1)])
    assert [r.first_token_seconds for r in results] == [4, 2]


def test_a_round_waits_for_the_device_once_to_draft_and_once_to_verify(
    target, relative, monkeypatch
):
    engine = Engine(target, ModelDrafter(relative), FixedGate(4), batch_size=2)
    waits, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(evaluate(*arrays)))
    chunks = engine.stream([Request([1, 2], 60, Sampling(1.0, top_p=0.9), end_tokens=[])] * 2)
    rounds = [chunk.round for chunk in itertools.islice(chunks, 2 + 2 * 5)][2:]
    assert all(round.drafted == 4 for round in rounds)
    assert len(waits) == 1 + 2 * 5


def test_generate_batch_equals_generate(target):
    prompts, options = ["one", [1, 2, 3], "a longer one"], {"max_tokens": 9, "temperature": 1.0}
    batched = generate_batch(target, prompts, batch_size=2, **options)
    assert outcomes(batched) == outcomes(generate(target, prompt, **options) for prompt in prompts)
