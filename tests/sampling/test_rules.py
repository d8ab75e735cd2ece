"""Each lossless rule, with each gate: proved by enumeration, and sampled through the engine."""

import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
from doubles import decode
from scipy import stats
from scipy.special import softmax
from tiny import oracle_logits, write_checkpoint

import specdec
from drafters import ModelDrafter, SyntheticDrafter
from specdec import Draft, Drafter, FixedGate, SpecdecError, check_gate
from specdec.engine import Decoder, Request, gating
from specdec.gates import proof
from specdec.kernels import Filters
from specdec.sampling import Rule, Sampling, laws

GATES = {
    "fixed": specdec.FixedGate(3),
    "cost": specdec.CostGate(),
    "reference": specdec.ReferenceGate(),
    "heuristic": specdec.HeuristicGate(first=2),
    "threshold": specdec.ThresholdGate(threshold=0.4),
}
TOKENS, SAMPLING = 5, Sampling(temperature=2.0)  # the prefill gives one, so a draft can have three


def resamples_from_the_target(p, q, draft, luck):
    for i, token in enumerate(draft):
        if not luck.passes(p[i][token] / q[i][token]):
            return [*draft[:i], luck.pick(p[i])]
    return [*draft, luck.pick(p[len(draft)])]


WRONG = Rule("wrong", resamples_from_the_target)


@pytest.mark.parametrize("gate", GATES)
def test_enumeration_proves_every_gate(gate):
    check_gate(GATES[gate])


@pytest.mark.parametrize("rule", [WRONG, "typical"])
def test_enumeration_fails_a_wrong_rule(rule):
    with pytest.raises(SpecdecError, match="moves the chance"):
        check_gate(FixedGate(3), [rule])


@pytest.mark.parametrize("rule", ["ratio", "block"])
def test_a_gate_that_could_drop_a_token_for_its_value_would_be_biased(rule, monkeypatch):
    monkeypatch.setattr(proof, "choose", lambda *given: gating.choose(*given[:4]))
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
        def run(luck):
            return len(rule(p, q, [luck.pick(law) for law in q], luck)) - 1

        return sum(chance * count for chance, count in proof._outcomes(run))

    assert (accepted(laws.ratio), accepted(laws.block)) == pytest.approx((10 / 9, 11 / 9))


def test_typicals_departure_is_its_exact_total_variation():
    p, q = np.array([0.6, 0.35, 0.04, 0.01]), np.array([0.1, 0.5, 0.3, 0.1])
    emitted = np.zeros(4)
    for chance, tokens in proof._outcomes(
        lambda luck: laws.typical([p, p], [q], [luck.pick(q)], luck)
    ):
        emitted[tokens[0]] += chance
    assert laws.typical_departure(p, q) == pytest.approx(np.abs(emitted - p).sum() / 2)
    assert laws.typical_departure(p, q) > 0.1


@pytest.mark.parametrize(
    "filters", [Filters(0.7), Filters(1.5, 3), Filters(1.0, 0, 0.6), Filters(1.0, 0, 1.0, 0.3)]
)
def test_the_law_is_what_is_drawn_from(kernels, filters):
    logits = mx.array([[0.3, 1.2, -mx.inf, 1.0, -0.5, 0.9]])
    law, count = np.array(kernels.probs(logits, filters), float)[0], 3000
    keys = np.random.default_rng(0).integers(0, 2**63, count).tolist()
    seen = np.bincount(
        np.array(kernels.sample(mx.repeat(logits, count, 0), keys, filters)), minlength=6
    )
    assert not seen[law == 0].any()
    assert stats.chisquare(seen[law > 0], count * law[law > 0] / law.sum()).pvalue > 1e-3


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
    """Of the joint law of the three tokens after the first."""
    target, logits = toy

    def law(text):
        p = softmax(logits(text) / sampling.temperature)
        dropped = (sampling.top_k == 2) or p.min() <= 1 - sampling.top_p
        p[p.argmin()] *= not dropped
        return p / p.sum()

    expected = np.zeros((3, 3, 3))
    for text in itertools.product(range(3), repeat=4):
        expected[text[1:]] += np.prod([law((1, *text[:i]))[t] for i, t in enumerate(text)])
    decoder = Decoder(
        target,
        drafter,
        gate,
        proof.ToyPrices(),
        accept=rule,
        batch_size=1 if gate.needs_prices else 50,
    )
    results = decoder.generate(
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
@pytest.mark.parametrize("gate", GATES)
def test_the_engine_samples_the_targets_law(toy, gate, rule):
    assert p_value(toy, unlike(toy), GATES[gate], rule) > 1e-3


@pytest.mark.parametrize("rule", [WRONG, "typical"])
def test_sampling_fails_a_wrong_rule(toy, rule):
    assert p_value(toy, unlike(toy), FixedGate(3), rule) < 1e-6


@pytest.mark.parametrize("rule", ["ratio", "block"])
@pytest.mark.parametrize("case", ["equal laws", "disjoint", "top-p", "argmax", "law withheld"])
def test_the_edges_of_the_two_laws(toy, rule, case):
    def only_the_worst(text):
        return np.where(toy[1](text) == toy[1](text).min(), 0, -np.inf)

    drafter, sampling = {
        "equal laws": (TableDrafter(toy[1]), SAMPLING),
        "disjoint": (TableDrafter(only_the_worst), Sampling(2.0, top_k=2)),
        "top-p": (unlike(toy), Sampling(2.0, top_p=0.8)),
        "argmax": (TableDrafter(lambda text: 1e4 * toy[1](text), drawn=False), SAMPLING),
        "law withheld": (TableDrafter(unlike(toy).logits, drawn=False), SAMPLING),
    }[case]
    assert p_value(toy, drafter, FixedGate(3), rule, sampling, count=400) > 1e-3


@pytest.mark.parametrize("rule", ["ratio", "block"])
def test_our_drafters_hand_over_the_law_that_they_drew_from(target, llama, rule):
    options = {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.3, "accept": rule}
    result = decode(target, [1, 2], ModelDrafter(llama, "f32"), **options)
    assert all(r.accepted == r.drafted for r in result.rounds)


@pytest.mark.parametrize("rule", ["ratio", "block", "typical"])
def test_greedy_text_is_the_same_under_every_rule(target, relative, rule):
    drafted = decode(target, [1, 2], ModelDrafter(relative), accept=rule)
    assert drafted.tokens == decode(target, [1, 2]).tokens
    with pytest.raises(SpecdecError, match="accept=match"):
        decode(target, [1], accept=rule, logits_processors=[lambda _, logits: logits])
    with pytest.raises(SpecdecError, match="accept=match"):
        decode(target, [1], SyntheticDrafter(), accept=rule, temperature=1.0)
