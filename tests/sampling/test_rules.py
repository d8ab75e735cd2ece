"""Each lossless rule, with each gate: proved by enumeration, and sampled through the engine."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from support.doubles import decode
from support.tiny import oracle_logits, write_checkpoint

import specdec
from drafters import ModelDrafter, SyntheticDrafter
from specdec import CostTable, Draft, Drafter, FixedGate, SpecdecError, check_gate
from specdec.engine import Engine, Request
from specdec.kernels import Filters
from specdec.learned import BuildsDrafts, Head
from specdec.sampling import Sampling, find_rule
from specdec.sampling.outcomes import outcomes
from specdec.sampling.trees import grow
from specdec.speculation import Speculator

GATES = {
    "fixed": specdec.FixedGate(3),
    "tree": specdec.FixedGate(3, nodes=4),
    "cost": specdec.CostGate(),
    "reference": specdec.ReferenceGate(),
    "bandit": specdec.BanditGate(),
    "heuristic": specdec.HeuristicGate(first=2),
    "threshold": specdec.ThresholdGate(threshold=0.4),
}
TOKENS, SAMPLING = 5, Sampling(temperature=2.0)  # the prefill gives one, so a draft can have three


class ResamplesFromTheTarget(specdec.AcceptRule):
    def accept(self, p, q, draft, rng):
        for i, token in enumerate(draft):
            if not rng.passes(p[i][token] / q[i][token]):
                return [*draft[:i], rng.pick(p[i])]
        return [*draft, rng.pick(p[len(draft)])]


WRONG = ResamplesFromTheTarget()
COSTS = CostTable({}, {0: {1: 1.0, 32: 5.65}}, {"any": {0: {1: 0.04, 8: 0.32}}}, kind="written")


@pytest.mark.parametrize(
    "gate", [*GATES.values(), specdec.Eagle2Gate(nodes=4)], ids=lambda gate: gate.name
)
def test_enumeration_proves_every_gate(gate):
    check_gate(gate)


@pytest.mark.parametrize("rule", [WRONG, "typical"])
def test_enumeration_fails_a_wrong_rule(rule):
    with pytest.raises(SpecdecError, match="moves the chance"):
        check_gate(FixedGate(3), [rule])


@pytest.mark.parametrize("rule", ["ratio", "block"])
def test_a_gate_that_could_drop_a_token_for_its_value_would_be_biased(rule, monkeypatch):
    def all_at_once(self, state, draft, nodes, keep=Speculator._keep):
        return draft.head(len(keep(self, state, replace(draft, probs=[]), nodes).tokens))

    monkeypatch.setattr(Speculator, "_keep", all_at_once)
    with pytest.raises(SpecdecError, match="moves the chance"):
        check_gate(GATES["threshold"], [rule])


def test_a_gate_with_state_on_itself_is_refused():
    class Counting(FixedGate):
        rounds = itertools.count()

        def plan(self, situation):
            return [next(self.rounds) % 3]

    with pytest.raises(SpecdecError, match="came again"):
        check_gate(Counting())


def test_block_accepts_more_than_ratio_and_both_their_known_share():
    p, q = np.array([[1 / 3, 2 / 3]] * 3), np.array([[2 / 3, 1 / 3]] * 2)  # Sun et al.'s example

    def accepted(rule):
        def run(rng):
            return len(find_rule(rule).accept(p, q, [rng.pick(row) for row in q], rng)) - 1

        return sum(chance * count for chance, count in outcomes(run))

    assert (accepted("ratio"), accepted("block")) == pytest.approx((10 / 9, 11 / 9))


def test_typicals_departure_is_its_exact_total_variation():
    p, q = np.array([0.6, 0.35, 0.04, 0.01]), np.array([0.1, 0.5, 0.3, 0.1])
    emitted, typical = np.zeros(4), find_rule("typical")
    for chance, tokens in outcomes(lambda rng: typical.accept([p, p], [q], [rng.pick(q)], rng)):
        emitted[tokens[0]] += chance
    departure = typical.tree_notes(grow([p, p], [0], None, [q]), [0])["departure"]
    assert departure == pytest.approx(np.abs(emitted - p).sum() / 2)
    assert departure > 0.1


@pytest.mark.parametrize(
    "filters", [Filters(0.7), Filters(1.5, 3), Filters(1.0, 0, 0.6), Filters(1.0, 0, 1.0, 0.3)]
)
def test_probs_are_what_is_drawn_from(kernels, filters):
    logits = mx.array([[0.3, 1.2, -mx.inf, 1.0, -0.5, 0.9]])
    probs, count = np.array(kernels.probs(logits, filters), float)[0], 3000
    keys = np.random.default_rng(0).integers(0, 2**63, count).tolist()
    seen = np.bincount(
        np.array(kernels.sample(mx.repeat(logits, count, 0), keys, filters)), minlength=6
    )
    assert not seen[probs == 0].any()
    assert stats.chisquare(seen[probs > 0], count * probs[probs > 0] / probs.sum()).pvalue > 1e-3


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A target of three tokens, and its logits after any text from mlx-lm."""
    folder = write_checkpoint(tmp_path_factory.mktemp("toy"), vocab_size=3, num_hidden_layers=1)
    target = specdec.load_target(folder, weights="f32", threads=1)
    return target, functools.cache(lambda text: oracle_logits(folder, list(text))[-1].astype(float))


class TableDrafter(Drafter):
    """Draws from `logits(text)`. Its confidence gives each drawn token away."""

    def __init__(self, logits, drawn=True):
        self.logits, self.drawn = logits, drawn

    def propose(self, context, width):
        tokens, confidence = [], []
        while len(tokens) < width:
            if tokens and context.goes_on and not context.goes_on({"confidence": confidence}):
                break
            logits = self.logits((*context.tokens, *tokens))
            row = mx.array(logits[None], mx.float32)
            tokens.append(int(context.sampler.draw(row, context.tokens, tokens)))
            confidence.append(softmax(logits / 2)[tokens[-1]])
        return Draft(tokens, {"confidence": confidence}, drawn=self.drawn)


def p_value(toy, drafter, gate, rule, sampling=SAMPLING, count=700):
    """Of the joint distribution of the three tokens after the first."""
    target, logits = toy

    def probs(text):
        p = softmax(logits(text) / sampling.temperature)
        dropped = (sampling.top_k == 2) or p.min() <= 1 - sampling.top_p
        p[p.argmin()] *= not dropped
        return p / p.sum()

    expected = np.zeros((3, 3, 3))
    for text in itertools.product(range(3), repeat=4):
        expected[text[1:]] += np.prod([probs((1, *text[:i]))[t] for i, t in enumerate(text)])
    engine = Engine(
        target,
        drafter,
        gate,
        COSTS,
        accept=rule,
        batch_size=1 if gate.needs_prices else 50,
    )
    results = engine.generate(
        Request([1], TOKENS, sampling, seed, end_tokens=[]) for seed in range(count)
    )
    seen = np.zeros_like(expected)
    np.add.at(seen, tuple(np.array([result.tokens[1:4] for result in results]).T), 1)
    assert sum(r.drafted for result in results for r in result.rounds) > count / 2
    assert not seen[expected == 0].any()
    order = np.argsort(expected.ravel())  # rare texts are pooled
    starts = [0, *np.flatnonzero(np.cumsum(expected.ravel()[order]) * count > 8)[1:]]
    pooled = [np.add.reduceat(x.ravel()[order], starts) for x in (seen, count * expected)]
    return stats.chisquare(*pooled).pvalue


def unlike(toy):
    return TableDrafter(lambda text: np.roll(toy[1](text), 1) * 1.5)


@pytest.mark.parametrize("rule", ["match", "ratio", "block"])
@pytest.mark.parametrize(
    "gate",  # enumeration proves every gate, so one is enough for a quick run
    [pytest.param(n, marks=() if n == "cost" else pytest.mark.slow) for n in GATES if n != "tree"],
)
def test_the_engine_samples_the_targets_distribution(toy, gate, rule):
    assert p_value(toy, unlike(toy), GATES[gate], rule) > 1e-3


class TableBuilder(BuildsDrafts):
    """Fills the engine's own builders from `logits(text)`."""

    def __init__(self, logits):
        self.logits = logits

    def attach(self, target):
        self.head = Head(target, None)

    def start(self, context):
        return SimpleNamespace(context=context)

    def build_drafts(self, states, builders):
        for state, builder in zip(states, builders, strict=True):
            texts = mx.array([list(state.context.tokens)])
            while True:
                logits = np.array([self.logits(tuple(text)) for text in texts.tolist()], np.float32)
                builder.add(self.head, mx.array(logits))
                if not builder.goes_on():
                    break
                texts = mx.concatenate([builder.carry(texts), builder.tips[:, None]], axis=1)


@pytest.mark.parametrize("rule", ["recursive", "traversal"])
@pytest.mark.parametrize(
    ("gate", "sampling"),
    [
        (GATES["tree"], SAMPLING),
        pytest.param(GATES["tree"], Sampling(2.0, top_k=2), marks=pytest.mark.slow),
        pytest.param(GATES["cost"], SAMPLING, marks=pytest.mark.slow),
        pytest.param(specdec.Eagle2Gate(3, 4, 2), SAMPLING, marks=pytest.mark.slow),
    ],
)
def test_the_engine_samples_the_targets_distribution_through_trees(toy, gate, sampling, rule):
    assert p_value(toy, TableBuilder(unlike(toy).logits), gate, rule, sampling) > 1e-3


@pytest.mark.parametrize("rule", [WRONG, "typical"])
def test_sampling_fails_a_wrong_rule(toy, rule):
    assert p_value(toy, unlike(toy), FixedGate(3), rule) < 1e-6


@pytest.mark.parametrize("rule", ["ratio", "block"])
@pytest.mark.parametrize("case", ["equal", "disjoint", "top-p", "argmax", "withheld"])
def test_the_edges_of_the_two_distributions(toy, rule, case):
    def only_the_worst(text):
        return np.where(toy[1](text) == toy[1](text).min(), 0, -np.inf)

    drafter, sampling = {
        "equal": (TableDrafter(toy[1]), SAMPLING),
        "disjoint": (TableDrafter(only_the_worst), Sampling(2.0, top_k=2)),
        "top-p": (unlike(toy), Sampling(2.0, top_p=0.8)),
        "argmax": (TableDrafter(lambda text: 1e4 * toy[1](text), drawn=False), SAMPLING),
        "withheld": (TableDrafter(unlike(toy).logits, drawn=False), SAMPLING),
    }[case]
    assert p_value(toy, drafter, FixedGate(3), rule, sampling, count=400) > 1e-3


@pytest.mark.parametrize("rule", ["ratio", "block"])
def test_our_drafters_hand_over_the_probs_that_they_drew_from(target, llama, rule):
    options = {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.3, "accept": rule}
    result = decode(target, [1, 2], ModelDrafter(llama, "f32"), **options)
    assert all(r.accepted == r.drafted for r in result.rounds)


@pytest.mark.parametrize("rule", ["ratio", "block", "traversal", "typical"])
def test_greedy_text_is_the_same_under_every_rule(target, relative, rule):
    drafted = decode(target, [1, 2], ModelDrafter(relative), accept=rule)
    assert drafted.tokens == decode(target, [1, 2]).tokens
    with pytest.raises(SpecdecError, match="accept=match"):
        decode(target, [1], accept=rule, logits_processors=[lambda _, logits: logits])
    with pytest.raises(SpecdecError, match="accept=match"):
        decode(target, [1], SyntheticDrafter(), accept=rule, temperature=1.0)
