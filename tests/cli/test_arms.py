import json
import re
from itertools import groupby
from pathlib import Path

import pandas as pd
import pytest

import specdec
from specdec.runs.compare import LiveArm
from specdec.runs.writer import RunWriter

QUICK = ("data.limit=4", "costs=m1-max", "output_dir=r")


def test_any_option_is_an_arm_and_the_arms_take_turns(cli, monkeypatch):
    calls, decode = [], LiveArm.decode

    def noting(setup, prompts):
        calls.append(next(iter(prompts)))
        return decode(setup, prompts)

    monkeypatch.setattr(LiveArm, "decode", noting)
    done = cli("run", "--compare", "target.weights=f32,q4", "gate=fixed,cost", *QUICK)
    assert done.status == 0, done.err
    assert [len(list(own)) for _, own in groupby(calls)] == [6] * 4  # a plain one for each format
    runs = specdec.load_runs("r").runs
    assert list(runs.weights + runs.gate.str[:4]) == ["f32fixe", "f32cost", "q4fixe", "q4cost"]
    assert set(runs.identical) == {1}

    assert cli("report", "runs=r", "baseline=0", defaults=False).status == 0
    found = pd.read_csv("r/report/results.csv").query("pooled")
    assert list(found.speedup) == pytest.approx(
        runs.tokens_per_second / runs.tokens_per_second[0], 1e-4
    )
    assert found.speedup_low[1:].notna().all()  # across formats too
    assert len(pd.read_csv("r/report/pairs.csv")) == 6 and "Arms that took turns" in done.out
    assert cli("run", "r/2/config.yaml", "output_dir=again", defaults=False).status == 0
    assert specdec.load_runs("again").runs.weights[0] == "q4"


@pytest.mark.parametrize(
    ("options", "needed"), [(["batch_size=1,8"], 97), (["batch_size=1", "load.rate=50,100"], 13)]
)
def test_an_arm_is_told_the_prompts_that_its_runs_units_need(cli, options, needed):
    assert cli("run", "--compare", *options, *QUICK).status == 0
    assert cli("report", "runs=r", defaults=False).status == 0
    page = Path("r/report/index.html").read_text()
    assert set(re.findall(r"An interval needs (\d+)", page)) == {str(needed)}


def test_more_threads_than_cpus_are_refused_before_any_timing(cli, native_path, monkeypatch):
    monkeypatch.setattr("specdec.runs.experiment.usable_cpus", lambda: 1)
    done = cli("run", "--compare", "target.threads=1,2", *QUICK)
    assert (done.status, "Lower its target.threads" in done.err) == (1, True)
    assert not list(Path("r").rglob("generations.jsonl"))


def test_stopped_arms_resume_as_one_run(cli, monkeypatch):
    add, calls = RunWriter.add, iter(range(99))

    def stopping(*given):
        if next(calls) == 5:
            raise KeyboardInterrupt
        add(*given)

    monkeypatch.setattr(RunWriter, "add", stopping)
    words = ("run", "--compare", "gate=fixed", "gate.width=1,2", *QUICK)
    assert cli(*words).status == 130
    done = cli(*words)
    assert "Resuming after 2 outputs" in done.err and "Arms that took turns" in done.out
    assert [json.loads(Path(f"r/{n}/summary.json").read_text())["outputs"] for n in "01"] == [4, 4]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "seed=1"], "from 2 to 32 arms, not 1"),
        (["run", "seed=range(10000000000)"], "from 2 to 32 arms"),
        (["run", "data.limit=1,2"], "must share data"),
        (["run", "target.adapter=null,lora"], "must share target.adapter"),
        (["run", "target.revision=a,b"], "must share target.revision"),
        (["run", "-m", "seed=1,2"], "without -m"),
        (["generate", "seed=1,2"], "goes with `specdec run`"),
    ],
)
def test_what_cannot_be_compared_is_refused(cli, words, cause):
    done = cli(words[0], "--compare", *words[1:])
    assert (done.status, done.err.count("\n"), cause in done.err) == (1, 1, True)


def test_two_drafters_of_one_name_are_told_apart(cli):
    others = "+drafter@also.short=ngram", "also.short.min_n=1", "+drafter@also.tree=suffix"
    done = cli("run", "drafter=ngram", *others, "gate=fixed", "data.limit=2")
    names = [line.partition("  ")[0] for line in done.out.splitlines() if "fixed" in line]
    assert sorted(names) == ["ngram", "ngram (also.short)", "suffix"]
