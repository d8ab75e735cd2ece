"""Static drafts, which no gate may cut, and scratch rows, which are computed but never emitted."""

import numpy as np
import pytest
from support.doubles import decode
from support.tiny import oracle_logits, random_tokens, write_checkpoint

import specdec
from drafters import MixDrafter
from specdec import CostGate, CostTable, Draft, Drafter, FixedGate, SpecdecError
from specdec.prompts import Conversation
from specdec.traces.tracer import make_trace

pytestmark = pytest.mark.slow_on_stock

PROMPT = random_tokens(7)
GATES = [FixedGate(3), FixedGate(3, nodes=20), specdec.ThresholdGate(3), CostGate(3)]


def costs(row_ms):
    verify = {0: {1: 1.0, 64: 1 + 63 * row_ms}}
    return CostTable({}, verify, {"any": {0: {1: 0.001, 8: 0.008}}}, kind="written")


class Forks(Drafter):
    """A static tree that hides the right path as the last and least likely of three children."""

    needs_continuation = True

    def __init__(self, scratch=None, shift=0):
        self.scratch, self.shift, self.seen = scratch, shift, []

    def start(self, context):
        return {"context": context}

    def propose(self, state, width):
        context, tokens, parents = state["context"], [], []
        future = context.continuation[len(context.tokens) - context.prompt_length :]
        for level, token in enumerate(future[:width]):
            tokens += [(token + self.shift + i) % 64 for i in (1, 2, 0)]
            parents += [3 * level - 1] * 3
        confidence = [0.3, 0.2, 0.001] * (len(tokens) // 3)
        state["draft"] = Draft(tokens, {"confidence": confidence}, parents, scratch=self.scratch)
        return state["draft"]


class Watcher(Forks):
    def on_verify(self, state, verification):
        if draft := state.pop("draft", None):
            self.seen.append(
                (state["context"].tokens[: -len(verification.path)], draft, verification)
            )


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.name)
def test_a_tree_from_propose_is_verified_whole(target, gate):
    result = decode(target, PROMPT, Forks(), gate=gate, costs=costs(0.01))
    assert result.tokens == decode(target, PROMPT).tokens
    assert {(r.drafted, r.rows, r.accepted) for r in result.rounds[:5]} == {(3, 10, 3)}


def test_a_static_tree_that_cannot_run_whole_is_refused(target):
    with pytest.raises(SpecdecError, match=r"9 rows, and cannot be cut to gate\.nodes=8"):
        decode(target, PROMPT, Forks(), gate=FixedGate(3, nodes=8))
    pair = type("Pair", (Drafter,), {"propose": lambda *_: Draft([1, 2], parents=[-1, -1])})()
    with pytest.raises(SpecdecError, match="static tree, but accept=ratio verifies no trees"):
        decode(target, PROMPT, pair, accept="ratio", temperature=1.0)
    with pytest.raises(SpecdecError, match="no scratch rows"):
        decode(target, PROMPT, MixDrafter([Forks(Draft([1]))]))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "repetition_penalty": 1.2}])
def test_a_drafter_finds_each_node_and_scratch_row_among_the_verified_rows(target, llama, options):
    scratch = Draft([5, 6, 5, 7, 8, 9, 10], parents=[-1, 0, -1, 2, 3, 4, 5])  # two spell [5]
    drafter = Watcher(scratch)
    result = decode(target, PROMPT, drafter, width=2, logprobs=1, max_tokens=10, **options)
    assert result.tokens == decode(target, PROMPT, max_tokens=10, **options).tokens
    for r in result.rounds:
        assert (r.drafted, r.accepted, r.rows - r.notes["scratch"]) == (2, 2, 7)
    text, draft, verification = drafter.seen[-1]
    for part in (draft, draft.scratch):
        texts = {-1: text}
        for node, (row, (parent, token)) in enumerate(
            zip(verification.rows_of(part), part.edges(), strict=True)
        ):
            texts[node] = [*texts[parent], token]
            expected = oracle_logits(llama, texts[node])[-1]
            np.testing.assert_allclose(verification.logits[row], expected, atol=2e-3)
    assert verification.rows_of(Draft([5, 63, 6])) == [verification.tokens.index(5, 1), None, None]


def test_a_scratch_row_is_never_emitted_even_if_it_is_right(target):
    class Knows(Forks):
        def propose(self, state, width):
            return Draft(scratch=super().propose(state, width))

    result = decode(target, PROMPT, Knows())
    assert result.tokens == decode(target, PROMPT).tokens
    assert {(r.drafted, r.accepted, r.rejected) for r in result.rounds} == {(0, 0, ())}
    assert result.rounds[0].rows == 13


def test_scratch_rows_stop_at_the_end_of_the_context(tmp_path):
    target = specdec.load_target(write_checkpoint(tmp_path, max_position_embeddings=16))
    result = decode(target, PROMPT, Forks(Draft([63] * 12)), width=1)
    assert result.tokens == decode(target, PROMPT).tokens
    assert all(r.context + 1 + r.notes["scratch"] == 16 for r in result.rounds if r.width)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("row_ms", "shift", "share"), [(0.01, 0, (0.8, 1)), (0.5, 0, (0, 0)), (0.025, 5, (0.01, 0.4))]
)
def test_the_default_gate_runs_a_static_draft_only_while_it_repays_its_rows(
    target, batch, row_ms, shift, share
):
    drafter, prompts = Forks(Draft([63] * 9), shift), [random_tokens(5, i) for i in range(batch)]
    options = {"gate": CostGate(3), "costs": costs(row_ms), "max_tokens": 70, "end_tokens": []}
    results = specdec.generate_batch(target, prompts, drafter=drafter, **options)
    rounds = [r for result in results for r in result.rounds[:-3]]
    assert all(r.rows == 1 or r.rows >= 18 for r in rounds)
    assert all(r.notes.get("static", 0) == (r.rows > 1) for r in rounds)
    assert share[0] <= np.mean([r.rows > 1 for r in rounds]) <= share[1]


@pytest.mark.parametrize("gate", [specdec.ReferenceGate(3), specdec.BanditGate(3)])
def test_the_other_gates_that_read_prices_price_scratch_rows(target, gate):
    def drafted_rounds(scratch):
        rounds = decode(target, PROMPT, Forks(scratch), gate=gate, costs=costs(0.1)).rounds
        return sum(r.rows > 1 for r in rounds)

    assert drafted_rounds(None) >= 5
    assert drafted_rounds(Draft([63] * 50)) == 1


def test_a_static_drafter_passes_the_check_and_its_trace_is_not_replayed(target, tmp_path):
    specdec.check_drafter(Forks(Draft([5, 6])), target, [PROMPT, PROMPT[::-1]])
    prompts = [Conversation("a", "x", ("abab",))]
    trace = make_trace(target, Forks(), prompts, specdec.Request([], 6), 3, costs(0.1))
    with pytest.raises(SpecdecError, match="drafts are static"):
        specdec.replay(trace, FixedGate(3))
