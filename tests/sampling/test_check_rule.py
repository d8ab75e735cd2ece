"""Rules that are lossless on three tokens, and what a real vocabulary shows of them."""

import json

import numpy as np
import pytest

import specdec
from drafters import ModelDrafter
from specdec import AcceptRule, SpecdecError
from specdec.checks.rule import check_rule
from specdec.sampling import find_rule


def best(weights, count):
    return np.where(weights >= np.sort(weights)[-min(count, len(weights))], weights, 0)


class Ratio(AcceptRule):
    def stands(self, p, q, token, place, rng):
        return rng.passes(min(1, p[token] / q[token]))

    def correct(self, left, rng):
        return rng.pick(left)

    def bonus(self, p, rng):
        return rng.pick(p)

    def accept(self, p, q, draft, rng):
        for i, token in enumerate(draft):
            if not self.stands(p[i], q[i], token, i, rng):
                return [*draft[:i], self.correct(np.maximum(p[i] - q[i], 0), rng)]
        return [*draft, self.bonus(p[-1], rng)]


def among(count):
    def correct(self, left, rng):
        ids = np.argsort(left)[-count:]
        return ids[rng.pick(left[ids])]

    return correct


LOSSY = {
    "the correction's best 5": {"correct": lambda _, left, rng: rng.pick(best(left, 5))},
    "its best 40,000": {"correct": lambda _, left, rng: rng.pick(best(left, 40_000))},
    "its best 100, by index": {"correct": among(100)},
    "the last token's floor": {"bonus": lambda _, p, rng: rng.pick(p * (p > 1e-7))},
    "a long draft's end": {"stands": lambda s, *x: x[3] >= 6 or Ratio.stands(s, *x)},
    "an unsure target": {"stands": lambda s, *x: x[0].max() < 0.1 or Ratio.stands(s, *x)},
    "a rare draft token": {"stands": lambda s, *x: x[1][x[2]] > 1e-3 and Ratio.stands(s, *x)},
}


@pytest.mark.parametrize("fault", LOSSY)
def test_a_rule_that_only_a_real_vocabulary_shows_up_is_refused(fault):
    with pytest.raises(SpecdecError, match=r"moves the chance .* of (50,000|256) tokens"):
        check_rule(type("Cut", (Ratio,), LOSSY[fault])())


def test_a_greedy_rule_that_forgives_a_near_tie_is_refused():
    class Forgiving(Ratio):
        when_greedy = True

        def accept(self, p, q, draft, rng):
            if not rng._greedy:
                return [rng.pick(p[0])]
            is_near = p[0][draft[0]] > 0.97 * p[0].max() and p.shape[1] > 3
            return [draft[0], rng.pick(p[1])] if is_near else [rng.pick(p[0])]

    with pytest.raises(SpecdecError, match="changes the text at temperature 0"):
        check_rule(Forgiving())


@pytest.mark.parametrize("rule", ["match", "ratio", "block"])
def test_our_rules_pass(rule):
    check_rule(find_rule(rule))


@pytest.mark.slow
def test_a_lossless_rule_that_looks_at_its_pick_passes():
    check_rule(type("Sorted", (Ratio,), {"correct": among(10**6)})())


def test_a_departure_is_recorded_only_if_it_is_known(llama, relative, tmp_path, monkeypatch):
    class Sometimes(Ratio):
        lossy = True

        def notes(self, p, q, emitted):
            return {"departure": 0.1} if len(emitted) > 1 else {}

    monkeypatch.setattr("specdec.checks.gate.check_rule", lambda rule: None)
    costs = specdec.CostTable({}, {0: {1: 1.0, 8: 2.0}}, {"any": {0: {1: 0.1}}}, kind="written")
    drafter, gate = ModelDrafter(relative), specdec.FixedGate(2)
    rules = {"ours": "ratio", "theirs": Ratio(), "partly": Sometimes()}
    arms = {n: specdec.Arm(drafter, gate, accept=rule, costs=costs) for n, rule in rules.items()}
    target = specdec.load_target(llama, threads=1)
    specdec.run_experiment(target, ["abc"], arms, tmp_path, max_tokens=24, temperature=1.0)
    summaries = [json.loads(file.read_text()) for file in tmp_path.rglob("summary.json")]
    departures = {summary["accept"]: summary["departure"] for summary in summaries}
    assert departures == {"ratio": 0, "Ratio": None, "Sometimes": None}
