import itertools
import json

import pandas as pd
import pytest
from released.home import counters, rounds_of

import specdec
from drafters import RecyclingDrafter, SuffixDrafter, SyntheticDrafter
from specdec.analysis.speedups import with_timed_groups
from specdec.engine import Request
from specdec.prompts import Conversation
from specdec.runs import Arm, LazyTarget, run_experiment
from specdec.runs.writer import RunWriter

PROMPTS = [Conversation(name, "", (name * 3,)) for name in "ab"]


def test_it_runs_skips_and_refuses_with_no_config(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.costs.measure.SWEEPS", 1)
    drafters = {tmp_path / "runs/a": SyntheticDrafter(1.0), tmp_path / "runs/b": None}

    def run(target, max_tokens=7):
        request, gate = Request([], max_tokens, end_tokens=()), specdec.FixedGate(2)
        arms = [Arm(folder, target, request, own, gate) for folder, own in drafters.items()]
        return run_experiment(arms, PROMPTS, skip_finished=True)

    first = run(specdec.load_target(llama))
    assert [(s["tokens_per_round"], s["identical"]) for s in first.summaries] == [(3, 1), (1, 1)]
    assert list(specdec.load_runs(tmp_path / "runs").runs["config.gate.width"]) == [2, 2]

    never_loaded = LazyTarget(str(llama), False, pytest.fail)
    again = run(specdec.load_target(llama))
    assert (first.skipped, again.skipped, again.summaries) == (False, True, first.summaries)
    with pytest.raises(specdec.SpecdecError, match="max_tokens=7 there, and 8 here"):
        run(never_loaded, max_tokens=8)


def test_a_batch_is_one_timed_unit_even_in_a_released_run(llama, tmp_path):
    target, costs = specdec.load_target(llama, threads=1), specdec.CostTable.load("m1-max")
    prompts = [Conversation(str(i), "", ("ab", "c")[: 1 + i % 2]) for i in range(9)]
    arm = Arm(tmp_path, target, Request([], 2, end_tokens=()), costs=costs, batch_size=2)

    def run():
        return run_experiment([arm], prompts, skip_finished=True)

    (summary,) = run().summaries
    assert (summary["prompts"], summary["timed_units"], summary["speedup_ci"]) == (9, 2, None)
    lines = list(map(json.loads, (tmp_path / "generations.jsonl").read_text().splitlines()))
    groups = [line.pop("timed_group") for line in lines]
    by_order = with_timed_groups(pd.DataFrame(lines), batch_size=2).timed_group
    assert groups == list(by_order) == [0] * 12 + [1]

    released = {k: v for k, v in summary.items() if k not in ("timed_units", "speedup_p")}
    (tmp_path / "summary.json").write_text(json.dumps(released | {"speedup_ci": [0.99, 1.01]}))
    (tmp_path / "checksums.json").unlink()  # which a released run lacks too
    assert run().summaries == [summary]


@pytest.mark.parametrize(("batch_size", "stops_at"), [(1, 1), (1, 4), (1, 7), (2, 3), (2, 19)])
def test_learners_resume_as_if_the_run_had_never_stopped(
    llama, tmp_path, monkeypatch, batch_size, stops_at
):
    target, add = specdec.load_target(llama), RunWriter.add
    prompts = [Conversation(str(i), "", ("abc"[i % 3] * 3,)) for i in range(5 * batch_size)]
    costs = specdec.CostTable(
        {}, {0: {1: 1.0, 9: 2.0}}, {"any": {0: {1: 0.1, 8: 0.2}}}, kind="written"
    )

    def run(name, drafters=(SuffixDrafter, RecyclingDrafter)):
        options = {"gate": specdec.BanditGate(), "costs": costs, "batch_size": batch_size}
        request, home = Request([], 12, end_tokens=()), tmp_path / name
        arms = [Arm(home / make.__name__, target, request, make(), **options) for make in drafters]
        run_experiment(arms, prompts)
        return [rounds_of(arm.folder) for arm in arms]

    def stopping(*given, calls=itertools.count()):  # noqa: B008
        if next(calls) == stops_at:
            raise KeyboardInterrupt
        add(*given)

    monkeypatch.setattr(RunWriter, "add", stopping)
    with pytest.raises(KeyboardInterrupt):
        run("stopped")
    whole = run("whole")
    assert run("stopped") == whole
    assert run("alone", [RecyclingDrafter]) == whole[1:]  # each arm has a gate of its own
    assert not list(tmp_path.rglob("learned.safetensors"))

    # Nor does the warm-up teach them anything.
    engine = specdec.Engine(target, SuffixDrafter(), specdec.BanditGate(), costs, batch_size=1)
    (first,) = engine.generate([Request(prompts[0].turns[0], 12, end_tokens=())])
    assert batch_size > 1 or counters(first.rounds) == [r[3:7] for r in whole[0] if r[0] == "0"]
