"""Tuning on a made-up machine, whose clock moves only by what each timed job is said to take."""

from collections import Counter

import pytest

import specdec
from drafters import NgramDrafter
from specdec.costs import audit, measure, store
from specdec.costs.store import find_costs, review_costs


class Machine:
    """A pass takes 10 ms and 1 more for each row, and a draft 1 ms for each token."""

    def __init__(self):
        self.now, self.calls, self.stalls, self.slowness = 0.0, Counter(), {}, {}

    def take(self, job, ms):
        number = self.calls.total()
        self.calls[job] += 1
        seconds = ms / 1000 * self.slowness.get(job[0], 1) + self.stalls.get(number, 0)
        self.now += seconds
        return seconds

    def verify(self, length, rows=1):
        return self.take(("wide" if rows > 1 else "plain", length, rows), 10 + rows)

    def draft(self, length, width, sequences=1):
        return self.take(("draft", length, width, sequences), width * sequences)

    def first_draft(self, length):
        return self.take(("first", length), 1 + length / 10)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(measure, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(measure.VerifyTimer, "__call__", machine.verify)
    monkeypatch.setattr(measure.VerifyTimer, "plain_step", machine.verify)
    monkeypatch.setattr(measure.DraftTimer, "__call__", machine.draft)
    monkeypatch.setattr(measure.DraftTimer, "first_draft", machine.first_draft)
    monkeypatch.setattr(store, "tune_schedules", lambda *given: None)
    monkeypatch.setattr(store, "verify_holds", audit.verify_holds)
    monkeypatch.setattr(store, "draft_holds", audit.draft_holds)
    return machine


@pytest.fixture
def later(llama, monkeypatch):
    """The table that a new process finds."""
    target = specdec.load_target(llama)

    def find():
        monkeypatch.setattr(store, "_accepted", set())
        monkeypatch.setattr(store, "_contradicted", set())
        return find_costs(target, NgramDrafter())

    find.target = target
    return find


def test_one_long_stall_anywhere_changes_nothing(machine, later):
    def curves():
        machine.calls.clear()
        verify = measure.measure_verify(later.target)
        return verify, measure.measure_draft(later.target, NgramDrafter(), verify, lambda: None)

    calm, jobs = curves(), machine.calls.total()
    for number in [*range(0, jobs - 12, 7), *range(jobs - 12, jobs)]:
        machine.stalls = {number: 600}
        assert curves() == calm


@pytest.mark.parametrize("slowness", [1, 10, 30, 1000])
def test_no_point_rests_on_one_sample(machine, later, slowness):
    machine.slowness = dict.fromkeys(["plain", "wide", "draft", "first"], slowness)
    table = later()
    del machine.calls["first", measure.BATCH_LENGTH]  # it warms up
    assert min(machine.calls.values()) >= 2
    assert all({1, 2, 4, 8} <= curve.keys() for curve in table.verify_ms.values())


@pytest.mark.parametrize("jobs", ["plain", "wide", "draft", "first", "plain wide draft first"])
def test_a_table_from_a_bad_spell_is_measured_again_and_a_good_one_is_checked_once(
    machine, later, jobs
):
    right = specdec.tune(later.target, NgramDrafter())
    machine.slowness = dict.fromkeys(jobs.split(), 3)
    assert specdec.tune(later.target, NgramDrafter()) != right
    machine.slowness = {}
    assert later() == right
    machine.calls.clear()
    assert later() == right
    assert 0 < machine.calls.total() < 60  # a quick check, where tuning takes hundreds
    machine.calls.clear()
    assert later() == right
    assert not machine.calls


@pytest.mark.parametrize(("slowness", "is_measured_again"), [(1.2, False), (3, True), (0.3, True)])
def test_rounds_that_contradict_a_confirmed_table_have_it_measured_again(
    machine, later, slowness, is_measured_again
):
    later()
    table = later()
    machine.slowness = {"wide": slowness}
    review_costs(table, [(4, 100, 14 * slowness)] * 8 + [(4, 100, 5000)])
    assert (later() != table) == is_measured_again


def test_an_engine_reviews_its_table_but_keeps_to_it(llama, monkeypatch):
    target = specdec.load_target(llama)
    table = specdec.CostTable(
        store.cost_key(target), {128: {1: 1e4, 8: 1e4}}, {"any": {128: {1: 1}}}
    )
    monkeypatch.setattr(store, "_contradicted", reviewed := set())
    options = {"drafter": NgramDrafter(), "costs": table, "max_tokens": 40, "end_tokens": ()}
    specdec.generate_batch(target, [[1, 2], [3, 4]], **options)
    assert not reviewed  # a batch's rounds have only shares of a pass
    first = specdec.generate(target, [1, 2], **options)
    assert reviewed
    again = specdec.generate(target, [1, 2], **options)
    assert [r.rows for r in again.rounds] == [r.rows for r in first.rounds]
