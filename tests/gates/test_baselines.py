"""The reference gate against its published worked values, and the two simple baselines."""

import pytest
from support.doubles import decode, situation, spy_on_passes
from support.tiny import random_tokens

from drafters import SyntheticDrafter
from specdec import CostTable, HeuristicGate, ReferenceGate, ThresholdGate
from specdec.gates.reference import alphas

M1_MAX = CostTable.load("m1-max")


def on_m1(*states, drafter=""):
    return situation(states, M1_MAX.prices(drafter), 7, drafter=drafter)


def test_the_worked_values():
    gate = ReferenceGate()
    alone, four = on_m1(state := gate.start()), on_m1(*(gate.start() for _ in range(4)))
    fresh = [1.073, 1.390, 1.737, 2.048, 2.308, 2.557, 2.778]
    assert gate.rates(alone) == pytest.approx(fresh, abs=1e-3)
    assert (gate.plan(alone), gate.plan(four)) == ([7], [3] * 4)
    assert gate.rates(four)[2] == pytest.approx(1.968, abs=1e-3)

    gate.observe(state, 7, 2)
    assert alphas([state]) == pytest.approx(
        [0.915, 0.917, 0.769, 0.877, 0.896, 0.899, 0.9], abs=1e-3
    )
    assert gate.rates(alone)[6] == pytest.approx(2.604, abs=1e-3)
    rounds = 0
    while width := gate.plan(alone)[0]:
        gate.observe(state, width, 0)
        rounds += 1
    assert rounds == 13


def test_each_drafter_has_its_cap():
    gate = ReferenceGate()
    assert [gate.plan(on_m1(gate.start(), drafter=d)) for d in ("mtp", "dflash2")] == [[4], [7]]


def test_idle_counts_drift_back_to_the_prior():
    gate = ReferenceGate(idle_decay=0.5)
    state = gate.start()
    state.accepted[0], state.rejected[0] = 0.0, 16.0
    assert gate.plan(on_m1(state)) == [0]
    gate.observe(state, 0, 0)
    assert alphas([state])[0] == pytest.approx(0.9 / 9)


def test_probes_come_after_8_16_and_32_steps_and_add_no_rows(target, monkeypatch):
    gate, passes = ReferenceGate(idle_decay=1.0, probe_depth=2), spy_on_passes(monkeypatch, target)
    options = {"gate": gate, "costs": M1_MAX, "max_tokens": 110}
    rounds = decode(target, random_tokens(5), SyntheticDrafter(0.0), **options).rounds
    off = next(i for i, r in enumerate(rounds) if not r.width)
    assert [(i, r.width) for i, r in enumerate(rounds[off:]) if r.width] == [
        (8, 2),
        (24, 2),
        (56, 2),
        (88, 2),
    ]
    assert passes[off - len(rounds) :] == [[1]] * (len(rounds) - off)


def test_a_probe_is_judged_by_the_plain_steps_that_follow(target):
    class Probing(ReferenceGate):
        def rates(self, situation):
            return []

        def review(self, state, tried, right):
            heard.append((tried, right))

    for wrong_from, expected in [(0, (1, 0)), (2, (3, 2)), (3, (3, 3))]:
        heard, drafter = [], SyntheticDrafter(wrong_from=wrong_from)
        decode(target, [1, 2], drafter, gate=Probing(probe_depth=3), costs=M1_MAX, max_tokens=16)
        assert heard == [expected]


def test_a_batch_drafts_once_on_a_table_that_prices_drafting_apart():
    table = CostTable({}, {0: {1: 1.0, 64: 1.0}}, {"": {0: {1: 0.1, 64: 6.4}}}, {"": {1: 1, 4: 1}})
    gate = ReferenceGate()
    four = situation([gate.start() for _ in range(4)], table.prices(""), 7, context=0)
    assert gate.rates(four)[:2] == pytest.approx([1.9 / 1.1, 2.71 / 1.2])


def test_the_heuristic_grows_by_two_and_shrinks_by_one(target):
    result = decode(
        target, [1, 2], SyntheticDrafter(wrong_from=3), gate=HeuristicGate(), max_tokens=40
    )
    assert [r.width for r in result.rounds[:7]] == [5, 4, 3, 5, 4, 3, 5]


def test_the_threshold_cuts_before_the_first_unsure_token():
    gate = ThresholdGate(threshold=0.5)
    assert gate.keep(None, 4, {"confidence": [0.9, 0.5, 0.4, 0.9]}) == 2
    assert gate.keep(None, 4, {}) == 4
    assert [gate.goes_on(None, {"confidence": [0.9, c]}) for c in (0.6, 0.4)] == [True, False]
