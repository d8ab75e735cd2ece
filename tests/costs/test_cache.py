"""When a cached table is measured again. Each measurement here gives a time of its own."""

import itertools

import pytest

import specdec
from drafters import MixDrafter, NgramDrafter
from specdec.costs import store
from specdec.costs.store import cost_key, find_costs


@pytest.fixture(autouse=True)
def counted(monkeypatch):
    times = itertools.count(1)

    def curves(*given):
        given[-1]()  # the pause after a sweep
        return {8: {1: float(next(times))}}

    monkeypatch.setattr(store, "measure_verify", curves)
    monkeypatch.setattr(store, "measure_draft", lambda *given: (curves(*given), {8: 0.0}))
    monkeypatch.setattr(store, "measure_batching", lambda *given: {1: 1.0})


def test_a_busy_machines_table_serves_only_until_it_is_calm(target, monkeypatch):
    def in_a_new_process(free):
        monkeypatch.setattr(store, "_accepted", set())
        monkeypatch.setattr("specdec.costs.disturbance.free_share", lambda *given: free)
        table = find_costs(target)
        return table.step_ms, bool(table.note)

    found = [in_a_new_process(free) for free in (0.4, 0.4, 0.8, 1.0, 0.4, 1.0)]
    assert found == [(1, True)] * 3 + [(2, False)] * 3


def test_a_table_from_too_few_cores_serves_no_other_job(llama, native_path, monkeypatch):
    target = specdec.load_target(llama, kernels=native_path, threads=2)
    tables = []
    for cpus in (1, 2, 1, 2):
        monkeypatch.setattr("specdec.system.cores.usable_cpus", lambda cpus=cpus: cpus)
        tables.append(find_costs(target))
    assert [table.step_ms for table in tables] == [1, 2, 1, 2]
    with pytest.raises(specdec.SpecdecError, match="1 usable"):
        tables[0].check_fits(cost_key(target))


@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: MixDrafter([NgramDrafter(), own])])
def test_a_drafter_that_is_edited_in_a_notebook_is_timed_again(target, wrap):
    def price(count):
        cell = {"__name__": "a_notebook", "specdec": specdec, "COUNT": count}
        exec(
            "class Mine(specdec.Drafter):\n"
            "    def propose(self, state, width): return specdec.Draft([5] * COUNT)",
            cell,
        )
        drafter = wrap(cell["Mine"]())
        return find_costs(target, drafter).prices(drafter.cost_key).draft(1, 8)

    assert [price(count) for count in (1, 1, 3, 3)] == [2, 2, 3, 3]
