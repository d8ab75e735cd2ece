import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from released.home import counters, rounds_of

import specdec
from drafters import MixDrafter, NgramDrafter, RecyclingDrafter, SuffixDrafter, SyntheticDrafter
from specdec import Arm, FixedGate, Request, run_experiment
from specdec.analysis import read_summary
from specdec.analysis.speedups import with_timed_groups
from specdec.prompts import Conversation
from specdec.runs import learned_state
from specdec.runs.writer import RunWriter

PROMPTS = ["aaa", "bbb"]
COSTS = specdec.CostTable({}, {0: {1: 1.0, 9: 2.0}}, {"any": {0: {1: 0.1, 8: 0.2}}}, kind="written")


@pytest.fixture(scope="module")
def model(llama):
    return specdec.load_target(llama, threads=1)


def test_it_runs_skips_refuses_and_reports(model, tmp_path):
    arms = {
        "Oracle & co": Arm(SyntheticDrafter(1.0), FixedGate(2), costs=COSTS),
        "Plain": Arm(gate=FixedGate(2), costs=COSTS),
    }

    def run(max_tokens=7):
        return run_experiment(
            model, PROMPTS, arms, tmp_path, skip_finished=True, max_tokens=max_tokens
        )

    first, again = run(), run()
    assert list(first.runs.tokens_per_round) == [3, 1]
    assert list(first.runs["config.gate.width"]) == [2, 2]
    expected = [specdec.generate(model, prompt, max_tokens=7).tokens for prompt in PROMPTS]
    assert list(first.generations.tokens) == 2 * expected
    assert (first.skipped, again.skipped) == (False, True)
    pd.testing.assert_frame_equal(again.runs, specdec.load_runs(tmp_path).runs)
    with pytest.raises(specdec.SpecdecError, match="max_tokens=7 there, and 8 here"):
        run(max_tokens=8)

    specdec.write_report(tmp_path)
    methods = pd.read_csv(tmp_path / "report/results.csv").method.unique()
    assert list(methods) == ["Oracle & co (not a real drafter)", "Plain"]


def test_its_saved_config_reruns_it_from_the_command_line(cli, model):
    Path("p.txt").write_text("aaa\nbbb\nccc\n")
    prompts = specdec.read_prompts("p.txt", limit=2, seed=1)
    arm = Arm(MixDrafter([NgramDrafter(max_n=3), SuffixDrafter()]), FixedGate(2), accept="ratio")
    first = run_experiment(model, prompts, [arm], "a", max_tokens=9, temperature=0.7, stop="z")
    assert cli("run", "a/0/config.yaml", "output_dir=b", defaults=False).status == 0
    assert Path("b/config.yaml").read_text() == Path("a/0/config.yaml").read_text()
    assert list(specdec.load_runs("b").generations.tokens) == list(first.generations.tokens)

    run_experiment(model, prompts[:1], [arm], "c", max_tokens=2)
    assert "data.path has no value" in cli("run", "c/0/config.yaml", defaults=False).err


class Table(specdec.Drafter):
    def __init__(self, table):
        self.table = table

    def propose(self, state, width):
        return specdec.Draft(self.table[:width].tolist())


def test_an_argument_that_no_config_can_hold_is_never_taken_for_unchanged(model, tmp_path):
    for token in (1, 2):
        arms = [Arm(Table(np.full(8, token)), FixedGate(2), costs=COSTS)]
        done = run_experiment(model, PROMPTS, arms, tmp_path, skip_finished=True, max_tokens=4)
        assert not done.skipped
    assert yaml.safe_load((tmp_path / "0/config.yaml").read_text())["drafter"]["table"] == "???"


def test_a_drafter_keeps_nothing_that_it_learned(model, tmp_path):
    arms = [Arm(SuffixDrafter(), FixedGate(4), costs=COSTS)]
    first, second = (run_experiment(model, PROMPTS, arms, tmp_path, max_tokens=9) for _ in "12")
    assert list(first.rounds.accepted) == list(second.rounds.accepted)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompts": "prompts.jsonl"}, "Give a list of prompts"),
        ({"prompts": 2 * [Conversation("a", "", ("b",))]}, "Several prompts have the id 'a'"),
        ({"arms": {}}, "Give the arms"),
        ({"arms": {"a": NgramDrafter()}}, "Give each arm as"),
        ({"arms": 2 * [Arm(SuffixDrafter())]}, "Two arms share one SuffixDrafter"),
        ({"arms": [Arm(), Arm(options={"template_kwargs": {"a": 1}})]}, "must share chat"),
        ({"max_token": 3}, "Unknown option 'max_token'"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_input_leaves_nothing(model, tmp_path, given, cause):
    usual = {"prompts": PROMPTS, "arms": [Arm()], "output_dir": tmp_path / "a"}
    with pytest.raises(specdec.SpecdecError, match=cause):
        run_experiment(model, **usual | given)
    assert not (tmp_path / "a").exists()


def test_a_trace_from_python_replays_as_the_live_run_went(model, tmp_path):
    gate, options = FixedGate(3), {"max_tokens": 12}
    specdec.record_trace(model, PROMPTS, NgramDrafter(), tmp_path / "trace", **options)
    replayed = specdec.replay(specdec.load_trace(tmp_path / "trace"), gate)
    live = run_experiment(model, PROMPTS, [Arm(NgramDrafter(), gate)], tmp_path / "a", **options)
    assert [row["emitted"] for row in replayed.round_rows] == list(live.rounds.emitted)


def test_a_batch_is_one_timed_unit_even_in_a_released_run(model, tmp_path):
    prompts = [Conversation(str(i), "", ("ab", "c")[: 1 + i % 2]) for i in range(9)]
    home, tmp_path = tmp_path, tmp_path / "0"

    def run():
        options = {"max_tokens": 2, "batch_size": 2, "skip_finished": True}
        run_experiment(model, prompts, [Arm(costs="m1-max")], home, **options)
        return read_summary(tmp_path)

    summary = run()
    assert (summary["prompts"], summary["timed_units"], summary["speedup_ci"]) == (9, 2, None)
    lines = list(map(json.loads, (tmp_path / "generations.jsonl").read_text().splitlines()))
    groups = [line.pop("timed_group") for line in lines]
    by_order = with_timed_groups(pd.DataFrame(lines), batch_size=2).timed_group
    assert groups == list(by_order) == [0] * 12 + [1]

    released = {k: v for k, v in summary.items() if k not in ("timed_units", "speedup_p")}
    (tmp_path / "summary.json").write_text(json.dumps(released | {"speedup_ci": [0.99, 1.01]}))
    (tmp_path / "checksums.json").unlink()  # which a released run lacks too
    assert run() == summary


@pytest.mark.parametrize(("batch_size", "stops_at"), [(1, 1), (1, 4), (1, 7), (2, 3), (2, 19)])
def test_learners_resume_as_if_the_run_had_never_stopped(
    model, tmp_path, monkeypatch, batch_size, stops_at
):
    add = RunWriter.add
    prompts = [Conversation(str(i), "", ("abc"[i % 3] * 3,)) for i in range(5 * batch_size)]
    gate = specdec.BanditGate()

    def run(name, drafters=(SuffixDrafter, RecyclingDrafter)):
        arms = [Arm(make(), gate, costs=COSTS) for make in drafters]
        options = {"max_tokens": 12, "batch_size": batch_size}
        done = run_experiment(model, prompts, arms, tmp_path / name, **options)
        return [rounds_of(Path(folder)) for folder in done.runs.folder]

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
    engine = specdec.Engine(model, SuffixDrafter(), specdec.BanditGate(), COSTS, batch_size=1)
    (first,) = engine.generate([Request(prompts[0].turns[0], 12)])
    assert batch_size > 1 or counters(first.rounds) == [r[3:7] for r in whole[0] if r[0] == "0"]


def test_learned_state_is_saved_ever_less_often(model, tmp_path, monkeypatch):
    engine, saves = specdec.Engine(model, RecyclingDrafter(), FixedGate(1)), []
    monkeypatch.setattr(learned_state, "write_snapshot", lambda *given: saves.append(outputs))
    monkeypatch.setattr(learned_state, "monotonic", lambda: 0.0)
    learned = learned_state.LearnedState({tmp_path: engine})
    for outputs in range(1, 10_001):
        learned.save(outputs)
    assert sum(saves) < 20 * 10_000  # so a state that grows with the outputs costs as they do
    assert all(later <= 1.07 * earlier + 1 for earlier, later in itertools.pairwise(saves))
    monkeypatch.setattr(learned_state, "monotonic", lambda: 61.0)
    learned.save(outputs)
    assert saves[-1] == 10_000
