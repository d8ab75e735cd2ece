"""What the released docs say in prose and in tables, with no example."""

from dataclasses import asdict, replace

import mlx.core as mx
import numpy as np
import pytest
import yaml
from released.home import counters, read_json
from released.releases import SMALL, TARGET, V0_1

import drafters
import specdec
from specdec import learned

PROMPT, LENGTH = [5, 9, 12, 30, 7], 20


def decode(target, drafter=None, gate=None, **options):
    options = {"max_tokens": LENGTH, "end_tokens": ()} | options
    return specdec.generate(target, PROMPT, drafter=drafter, gate=gate, **options)


class Copier(specdec.Drafter):
    """Drafts the target's own output, a step at a time, with the token at `wrong` spoilt."""

    needs_continuation = True

    def __init__(self, wrong=None):
        self.wrong, self.widths = wrong, []

    def propose(self, state, width):
        done = len(state.tokens) - state.prompt_length
        tokens, features = [], {"confidence": [], "step": []}
        for step, token in enumerate(state.continuation[done : done + width]):
            if step and state.goes_on is not None and not state.goes_on(features):
                break
            tokens.append((token + (step == self.wrong)) % 64)
            features["confidence"].append(0.9)
            features["step"].append(step)
        self.widths.append(len(tokens))
        return specdec.Draft(tokens, features)


class Brancher(Copier):
    """Its first choice is wrong, and its second is right."""

    def propose_trees(self, states, depths, beams):
        self.asked = depths, beams
        drafts = []
        for state in states:
            (right,) = self.propose(state, 1).tokens
            features = {"confidence": [0.6, 0.3]}
            drafts.append(specdec.Draft([(right + 1) % 64, right], features, parents=[-1, -1]))
        return drafts


class Twin(specdec.Drafter):
    """Draws from the target itself."""

    def __init__(self, drawn):
        self.drawn = drawn

    def attach(self, target):
        self.target = target

    def propose(self, state, width):
        draft = []
        for _ in range(width):
            logits = self.target.logits([*state.tokens, *draft])[-1:]
            draft.append(state.sampler.draw(logits, state.tokens, draft).item())
        return specdec.Draft(draft, drawn=self.drawn)


class Widest(specdec.Gate):
    def plan(self, situation):
        return [candidate.limit for candidate in situation.candidates]


def test_commit_hears_of_every_kept_row_with_its_taps(tiny):
    class Listener(Copier):
        taps = (-1, 0, "final")

        def start(self, context):
            self.tokens, self.rows = [], {tap: [] for tap in self.taps}
            return context

        def commit(self, state, tokens, taps):
            self.tokens += tokens
            for tap, rows in self.rows.items():
                rows += taps[tap].tolist()

        def propose(self, state, width):
            assert self.tokens == list(state.tokens[:-1])  # all but the anchor
            assert state.prompt_length == len(PROMPT)
            return super().propose(state, width)

    class Skipping(specdec.Gate):
        def plan(self, situation):
            return [3 * (candidate.context % 3 == 0) for candidate in situation.candidates]

    result = decode(tiny, drafter := Listener(wrong=1), Skipping(3))
    assert {round.width for round in result.rounds} >= {0, 3}
    assert len(drafter.tokens) > LENGTH
    (whole,) = tiny.forward([specdec.Rows(tiny.new_cache(), drafter.tokens)], taps=drafter.taps)
    for tap, rows in drafter.rows.items():
        assert np.array(rows) == pytest.approx(np.array(whole.taps[tap]), abs=1e-3)


def test_attach_may_refuse_a_target(tiny):
    class Misfit(Copier):
        def attach(self, target):
            raise specdec.SpecdecError(f"Not for a hidden size of {target.hidden_size}.")

    with pytest.raises(ValueError, match="hidden size of 64"):
        decode(tiny, Misfit(), specdec.FixedGate(3))


def test_propose_batch_gets_a_batch(tiny):
    sizes = []

    class Together(Copier):
        def propose_batch(self, states, widths):
            sizes.append(len(states))
            return [self.propose(*pair) for pair in zip(states, widths, strict=True)]

    prompts, options = [PROMPT, "abc", [{"role": "user", "content": "abc"}]], {"max_tokens": 12}
    gate = specdec.FixedGate(2)
    results = specdec.generate_batch(tiny, prompts, drafter=Together(), gate=gate, **options)
    assert max(sizes) == 3
    alone = [specdec.generate(tiny, prompt, **options).tokens for prompt in prompts]
    assert [result.tokens for result in results] == alone
    assert alone[1] == alone[2]


def test_a_gate_asks_for_a_tree_and_a_drafter_gives_one(tiny):
    parents = []

    class Branching(Widest):
        def tree(self, state):
            return 5, 2

        def keep(self, state, drafted, features):
            parents.append(list(features["parent"]))
            return drafted

    result = decode(tiny, drafter := Brancher(), Branching(1))
    assert result.tokens == decode(tiny).tokens
    assert counters(result.rounds)[:9] == [[1, 1, 3, 1]] * 9
    assert [list(asked) for asked in drafter.asked] == [[1], [2]]
    assert parents[0] == [-1, -1]


@pytest.mark.parametrize(("accept", "drawn"), [("match", False), ("ratio", True), ("block", True)])
def test_a_draft_from_the_sampler_meets_the_targets_noise_or_gives_its_law(tiny, accept, drawn):
    options = {"temperature": 1.0, "accept": accept, "max_tokens": 13}
    result = decode(tiny, Twin(drawn), specdec.FixedGate(3), **options)
    assert counters(result.rounds) == [[3, 3, 4, 3]] * 3


def test_a_draft_that_is_not_drawn_counts_as_certain(tiny):
    result = decode(tiny, Twin(False), specdec.FixedGate(3), temperature=1.0, accept="ratio")
    assert len(result.rounds) > LENGTH / 2


def test_a_drafters_name_and_cost_key(shell, tiny):
    class Named(Copier):
        name, cost_key = "mine", "mine, slow"

    class Curious(Widest):
        needs_prices = True

        def plan(self, situation):
            seen.add((situation.prices.verify(4, 9), situation.prices.draft(1, 9)))
            return super().plan(situation)

    table, seen = specdec.tune(tiny, Named()), set()
    decode(tiny, Named(), Curious(2))
    prices = table.prices("mine, slow")
    assert seen == {(prices.verify(4, 9), prices.draft(1, 9))}
    with pytest.raises(specdec.SpecdecError):
        table.prices("mine")


def test_what_a_gate_sees_and_notes(tiny):
    class Noting(specdec.Gate):
        needs_prices = True

        def start(self):
            return {}

        def plan(self, situation):
            (candidate,) = situation.candidates
            price = situation.prices.verify(4, candidate.context)
            candidate.state.update(context=candidate.context, limit=candidate.limit, price=price)
            return [candidate.limit]

        def observe(self, state, drafted, accepted):
            state.update(drafted=drafted, accepted=accepted)

        def notes(self, state):
            return dict(state)

    costs = specdec.CostTable.load(V0_1.examples / "costs_1.yaml")
    rounds = decode(tiny, Copier(wrong=2), Noting(4), costs=costs, max_tokens=12).rounds
    assert counters(rounds) == [[4, 4, 5, 2]] * 3 + [[1, 1, 2, 1]]
    for round in rounds:
        fields = {name: asdict(round)[name] for name in ("context", "drafted", "accepted")}
        noted = {name.removeprefix("gate."): value for name, value in round.notes.items()}
        assert noted == fields | {"limit": round.width, "price": 24}
    assert [round.context for round in rounds] == [5, 8, 11, 14]
    assert replace(rounds[0], notes={}).emitted == 3


def test_goes_on_stops_a_drafter_and_keep_cuts_its_draft(tiny):
    reviews = []

    class Cutting(Widest):
        def goes_on(self, state, features):
            return len(features["confidence"]) < 4

        def keep(self, state, drafted, features):
            return sum(step < 2 for step in features["step"])

        def review(self, state, tried, right):
            reviews.append((tried, right))

    result = decode(tiny, drafter := Copier(wrong=2), Cutting(6))
    assert drafter.widths[:4] == [4] * 4
    assert counters(result.rounds)[:4] == [[6, 2, 3, 2]] * 4
    assert reviews[:4] == [(3, 2)] * 4  # the first token that was left out is judged too


def test_check_gate_names_a_gate_that_does_not_repeat_itself():
    class Forgetful(specdec.Gate):
        calls = 0

        def plan(self, situation):
            self.calls += 1
            return [self.calls % 3 for _ in situation.candidates]

    specdec.check_gate(Widest(3))
    with pytest.raises(specdec.SpecdecError, match="Forgetful"):
        specdec.check_gate(Forgetful(3))


def test_check_drafter_names_a_drafter_whose_state_leaks(tiny):
    class Leaky(specdec.Drafter):
        calls = 0

        def propose(self, state, width):
            self.calls += 1
            return specdec.Draft([self.calls % 61])

    with pytest.raises(specdec.SpecdecError, match="Leaky"):
        specdec.check_drafter(Leaky(), tiny, ["abc", "def"])


def test_pieces_cut_the_text_by_kind(tiny):
    options = {"drafter": Copier(wrong=1), "gate": specdec.FixedGate(2), "max_tokens": 7}
    result = specdec.generate(tiny, "abc", **options)
    assert [piece.kind for piece in result.pieces][:5] == ["plain", *["accepted", "corrected"] * 2]
    assert [piece.text for piece in result.pieces] == list(result.text)  # a letter a token
    chunks = list(specdec.stream(tiny, "abc", **options))
    assert [piece for chunk in chunks for piece in chunk.pieces] == result.pieces
    assert chunks[-1].result.tokens == result.tokens


def test_how_an_output_ends(tiny):
    whole = specdec.generate(tiny, "abc", max_tokens=8)
    assert (whole.finish_reason, len(whole.tokens)) == ("max_tokens", 8)
    stopped = specdec.generate(tiny, "abc", stop=whole.text[2:4])
    ended = specdec.generate(tiny, "abc", end_tokens=[whole.tokens[3]])
    assert [(r.finish_reason, r.text, r.tokens) for r in (stopped, ended)] == [
        ("stop", whole.text[:2], whole.tokens[:4]),
        ("end_token", whole.text[:3], whole.tokens[:4]),
    ]


def test_a_logits_processor_is_called_once_for_each_emitted_token(tiny):
    histories = []

    def count_up(tokens, logits):
        histories.append(tokens.tolist())
        return mx.where(mx.arange(64) == tokens[-1] + 1, logits, -mx.inf)

    drafter = drafters.NgramDrafter(min_n=1)
    result = decode(tiny, drafter, specdec.FixedGate(3), logits_processors=[count_up])
    assert result.tokens == list(range(8, 8 + LENGTH))
    assert histories == [PROMPT + result.tokens[:n] for n in range(LENGTH)]


def test_the_names_that_the_docs_list():
    for kind in ("Mtp", "Eagle3", "DFlash", "DFlash2", "DSpark"):
        assert issubclass(getattr(drafters, f"{kind}Drafter"), specdec.LearnedDrafter)
    parts = ("AttentionSpec", "LayerParts", "Matrix", "Norm", "Places")
    assert all(isinstance(getattr(learned, name), type) for name in parts)
    for name in ("projection", "tap_projection", "norm", "matrix", "table", "array", "head"):
        assert callable(getattr(learned.Weights, name))


def small(**options):
    return drafters.ModelDrafter(SMALL, **options)


# Options that take no `+`, and the drafter and the gate that they stand for.
OPTIONS = {
    "gate=fixed gate.nodes=12 gate.beam=1 drafter.prompt_tokens=4": lambda: (
        small(prompt_tokens=4),
        specdec.FixedGate(3, nodes=12, beam=1),
    ),
    "drafter=model gate.nodes=2 gate.beam=2": lambda: (small(), specdec.CostGate(nodes=2, beam=2)),
    "drafter=mix drafter@drafter.parts.second=model drafter.enough=0.1 gate=reference": lambda: (
        drafters.MixDrafter([drafters.NgramDrafter(), small()], enough=0.1),
        specdec.ReferenceGate(),
    ),
    "drafter=ngram drafter.min_n=1 drafter.max_n=3 gate=heuristic gate.first=2": lambda: (
        drafters.NgramDrafter(min_n=1, max_n=3),
        specdec.HeuristicGate(first=2),
    ),
    "drafter.weights=q4 gate=threshold gate.threshold=0.1": lambda: (
        small(weights="q4"),
        specdec.ThresholdGate(threshold=0.1),
    ),
}


@pytest.mark.parametrize("options", OPTIONS)
def test_options_reach_the_drafter_and_the_gate(shell, tiny, options):
    usual = f"target.path={TARGET} costs=written.yaml prompt=abcabcabcabc max_tokens=24"
    shell(f"specdec generate {usual} {options} output_dir=out")
    rounds = [specdec.Round(**round) for round in read_json("out/generation.json")["rounds"]]
    (drafter, gate), costs = OPTIONS[options](), specdec.CostTable.load("written.yaml")
    same = {"drafter": drafter, "gate": gate, "costs": costs, "max_tokens": 24}
    assert counters(rounds) == counters(specdec.generate(tiny, "abcabcabcabc", **same).rounds)
    assert any(round.drafted for round in rounds)


def test_options_that_no_example_uses_are_taken(shell):
    given = {
        "target": {"weights": "q6", "kv_bits": 8, "kernels": "stock", "threads": 1},
        "data": {"limit": 2, "seed": 1, "column": "q", "split": "test", "categories": ["a", "b"]},
        "sampling": {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1},
        "train": {"tokens": 9, "held_out": 2, "weight_decay": 0.1, "byte_products": False},
        "report": {"seen": "QA", "split": True},
        "wandb": {"mode": "offline", "project": "p", "entity": "e", "group": "g"},
        "gate": {"decay": 0.9, "idle_decay": 0.8, "probe_depth": 2},
    }
    words = [
        f"{group}.{name}={str(value).replace(' ', '')}"
        for group, options in given.items()
        for name, value in options.items()
    ]
    top = {"batch_size": 2, "stop": "x", "repeat": 1, "logger": "wandb", "baseline": "mtp"}
    words += [f"{name}={value}" for name, value in top.items()]
    printed = yaml.safe_load(shell("specdec run --cfg job gate=reference", *words))
    assert {group: {n: printed[group][n] for n in given[group]} for group in given} == given
    assert {name: printed[name] for name in top} == top
