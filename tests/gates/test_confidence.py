"""The cost gate with a drafter that reports its confidence, and the engine's hooks for that."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.doubles import decode, situation
from support.drafter_files import load_case, write_target

import specdec
from specdec import CostGate, FixedGate

PRICES = SimpleNamespace(
    verify=lambda rows, _: 1 + 0.12 * (rows - 1),
    draft=lambda width, *_: 0.08 * width,
    whole_rounds=False,
)


def speedup(report, chances=(0.15, 0.95), stepwise=True, rounds=4000):
    """Each token is easy or hard. `report` turns its true chance into the drafter's confidence."""
    gate, rng = CostGate(), np.random.default_rng(0)
    state, tokens, clock = gate.start(), 0, 0.0
    for _ in range(rounds):
        (width,) = gate.plan(situation([state], PRICES))
        true = rng.choice(chances, width)

        def features(count, true=true):
            return {"confidence": [report(p) for p in true[:count]]} if report else {}

        stops = (n for n in range(1, width) if stepwise and not gate.goes_on(state, features(n)))
        drafted = next(stops, width)
        kept = gate.keep(state, drafted, features(drafted)) if width else 0
        right = int(np.cumprod(rng.random(drafted) < true[:drafted]).sum())
        gate.observe(state, kept, accepted := min(right, kept))
        if tried := min(drafted, accepted + 1):
            gate.review(state, tried, min(right, tried))
        tokens, clock = (
            tokens + accepted + 1,
            clock + PRICES.verify(kept + 1, 0) + PRICES.draft(drafted),
        )
    return tokens / clock


@pytest.mark.parametrize(("stepwise", "gain"), [(True, 1.1), (False, 1.01)])
def test_true_confidence_beats_none(stepwise, gain):
    assert speedup(lambda p: p, stepwise=stepwise) > gain * speedup(None)


@pytest.mark.parametrize("report", [lambda p: p**3, lambda p: p**0.2], ids=["shy", "bold"])
def test_a_biased_confidence_is_corrected(report):
    assert speedup(report) > 0.96 * speedup(lambda p: p)


@pytest.mark.parametrize("value", [0.0, 1.0, float("nan")])
def test_a_meaningless_confidence_costs_little(value):
    assert speedup(lambda _: value) > 0.9 * speedup(None)


def test_a_drafter_that_is_sure_and_wrong_is_left_idle():
    assert speedup(lambda _: 0.99, chances=[0.0]) > 0.98


class Cutting(FixedGate):
    """Stops a draft at three tokens, and verifies two."""

    def start(self):
        self.seen = []

    def goes_on(self, state, features):
        return len(features["confidence"]) < 3

    def keep(self, state, drafted, features):
        self.seen.append(features["confidence"])
        return min(2, drafted)


@pytest.mark.parametrize(("case", "proposed"), [("mtp-llama", 3), ("dflash2", 5)])
def test_a_gate_can_stop_and_cut_a_draft(case, proposed, path, tmp_path):
    target = specdec.load_target(write_target(tmp_path / "m"), weights="f32", kernels=path)
    result = decode(target, [1, 2, 3], load_case(case, tmp_path), gate=(gate := Cutting(6)))
    assert result.tokens == decode(target, [1, 2, 3]).tokens
    assert {(r.width, r.drafted, r.rows) for r in result.rounds[:5]} == {(6, 2, 3)}
    assert np.shape(gate.seen[:5]) == (5, proposed)
