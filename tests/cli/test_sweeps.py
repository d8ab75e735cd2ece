import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.tiny import write_checkpoint

import specdec
from specdec.runs import writer
from specdec.store.files import locking

TURNS = "".join(json.dumps({"id": i, "turns": [f"ab{i} ab", "again"]}) + "\n" for i in range(3))
SWEEP = ("run", "-m", "data.path=p.jsonl", "seed=0,1", "sampling.temperature=1")
DRAFTERS = """
import os, signal
from drafters import NgramDrafter

class Killer(NgramDrafter):
    started = 0

    def start(self, context):
        Killer.started += 1
        if str(Killer.started) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().start(context)

class Buggy(NgramDrafter):
    def propose(self, state, width):
        return 1 / 0
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "p.jsonl").write_text(TURNS)
    (tmp_path / "faulty.py").write_text(DRAFTERS)


def outcome(folder):
    """All that does not depend on the clock."""
    runs = specdec.load_runs(folder)
    rounds = runs.rounds[["run", "prompt_id", "turn", "width", "accepted"]]
    return runs.generations[["prompt_id", "turn", "tokens"]].values.tolist(), rounds.values.tolist()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("stop_at", [14, 15, 16, 17])
def test_a_stopped_sweep_resumes_where_it_was(cli, monkeypatch, stop_at):
    """Each turn appends two lines for each of two drafters. Any of the four may be cut short."""
    fault = KeyboardInterrupt() if stop_at in (14, 17) else OSError(errno.ENOSPC, "No space left")
    words = *SWEEP, "+drafter@also.b=synthetic", "data.limit=2"
    assert cli(*words, "output_dir=whole").status == 0
    append, calls = writer.append_line, iter(range(-10, 99))

    def cut_short(path, data):
        if next(calls) == stop_at:
            with path.open("a") as file:
                file.write(json.dumps(data)[:30])
            raise fault
        append(path, data)

    monkeypatch.setattr(writer, "append_line", cut_short)
    assert cli(*words).status in (1, 130)
    (folder,) = Path("outputs").iterdir()
    finished, kept = snapshot(folder / "0"), (folder / "1/generations.jsonl").read_text()

    again = cli(*words)
    assert again.status == 0
    assert "Resuming after 2 outputs" in again.err
    assert snapshot(folder / "0") == finished
    assert (folder / "1/generations.jsonl").read_text().split("\n")[:2] == kept.split("\n")[:2]
    assert outcome(folder) == outcome("whole")
    assert not [path for path in folder.rglob("*") if path.name.startswith((".", "journal"))]


def test_a_killed_run_resumes_inside_a_conversation(cli, llama):
    words = ["data.path=p.jsonl", "drafter._target_=faulty.Killer", "gate=fixed", "max_tokens=12"]
    words.append("costs=m1-max")  # or timing the drafter would count towards its death
    assert cli("run", *words, "output_dir=whole/a").status == 0
    command = [sys.executable, "-m", "specdec", "run", f"target.path={llama}", "drafter=ngram"]
    killed = subprocess.run([*command, *words, "output_dir=x/a"], env=os.environ | {"KILL_AT": "5"})
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming after 3 outputs" in cli("run", *words, "output_dir=x/a").err
    assert outcome("x") == outcome("whole")


def test_a_sweep_never_overwrites_another(cli):
    cli(*SWEEP, "output_dir=a")
    before = snapshot("a")
    assert cli(*SWEEP, "max_tokens=5", "output_dir=a").status == 1
    assert snapshot("a") == before

    Path("p.jsonl").write_text(TURNS.replace("ab", "cd"))  # the same options, but other prompts
    assert "skipped" not in cli(*SWEEP, "output_dir=a").out
    assert Path("a/0/earlier-1/summary.json").read_bytes() == before[Path("a/0/summary.json")]
    with locking(Path("a/0/.lock")):
        assert "Another job is writing" in cli(*SWEEP, "skip_finished=false", "output_dir=a").err


def test_changed_weights_are_not_taken_for_finished(cli, tmp_path):
    words = "run", "-m", "drafter=model", "drafter.path=small", "gate=fixed", "data.limit=1"
    for seed, skipped in [(1, False), (1, True), (2, False)]:
        write_checkpoint(tmp_path / "small", seed=seed)
        assert ("skipped" in cli(*words, "output_dir=a").out) == skipped


def test_an_edited_config_starts_afresh(cli, monkeypatch):
    cli("run", "data.limit=1", "output_dir=a")
    with monkeypatch.context() as patch:
        patch.setattr(writer.RunWriter, "finish", lambda *given, **more: os.stat("no/such"))
        assert cli("run", "a/config.yaml", defaults=False).status == 1
    Path("a/config.yaml").write_text(Path("a/config.yaml").read_text().replace(": 12", ": 9"))
    assert cli("run", "a/config.yaml", defaults=False).status == 0
    assert len(list(Path("outputs").iterdir())) == 2


def test_a_config_from_before_the_newer_options_is_the_same_run(cli):
    cli(*SWEEP, "output_dir=a")
    config = yaml.safe_load(Path("a/0/config.yaml").read_text())
    del config["repeat"], config["data"]["tasks"], config["data"]["column"]
    del config["gate"]["nodes"], config["gate"]["beam"]
    Path("a/0/config.yaml").write_text(yaml.safe_dump(config))
    assert cli(*SWEEP, "output_dir=a").out.count("skipped") == 2
    assert list(specdec.load_runs("a").runs["config.gate.nodes"]) == [31, 31]
    words = "a/0/config.yaml", "data.column=turns", "gate.nodes=0", "output_dir=b"
    assert cli("run", *words, defaults=False).status == 0
    gate = yaml.safe_load(Path("b/config.yaml").read_text())["gate"]
    assert (gate["nodes"], gate["beam"]) == (0, 1)


@pytest.mark.parametrize("words", [("run", "data.path=p.jsonl"), SWEEP], ids=["lone", "sweep"])
def test_a_folder_with_an_older_marker_is_found_by_its_records(cli, monkeypatch, words):
    with monkeypatch.context() as patch:
        patch.setattr(writer.RunWriter, "finish", lambda *given, **more: os.stat("no/such"))
        assert cli(*words).status == 1
    (marker,) = Path("outputs").glob("*/.unfinished.*")
    marker.rename(marker.with_name(".unfinished-0123456789abcdef"))
    assert "Going on" not in cli(*words, "max_tokens=2").err
    assert "Resuming after 6 outputs" in cli(*words).err


def test_a_bug_in_one_job_does_not_stop_the_rest(cli):
    targets = "drafter._target_=faulty.Buggy,drafters.NgramDrafter"
    done = cli("run", "-m", targets, "gate=fixed", "data.limit=1", "output_dir=a")
    assert done.status == 1
    assert "ZeroDivisionError" in done.err
    assert done.err.endswith("reasons above: 0.\n")
    assert [path.parent.name for path in Path("a").glob("*/summary.json")] == ["1"]


@pytest.mark.cpu_only("a GPU's peak memory depends on what is in flight")
def test_jobs_share_the_target_and_nothing_else(cli, monkeypatch):
    loads, load = [], specdec.load_target
    monkeypatch.setattr(
        "specdec.cli.build.load_target", lambda **given: loads.append(given) or load(**given)
    )
    monkeypatch.setattr("specdec.cli.build._loaded", {})
    words = "data.path=p.jsonl", "sampling.temperature=1", "seed=0"
    cli("run", "-m", *words, "max_tokens=300,8", "batch_size=3", "output_dir=sweep")
    cli("run", *words, "max_tokens=8", "batch_size=3", "output_dir=alone/1")
    assert len(loads) == 1
    assert outcome("sweep/1") == outcome("alone")
    large, small = specdec.load_runs("sweep").runs.peak_memory_mb
    assert large > small + 0.07
    assert small == pytest.approx(specdec.load_runs("alone").runs.peak_memory_mb[0], abs=0.05)


@pytest.mark.slow
def test_a_sweep_through_submitit(cli):
    cli("tune", "output_dir=tuned")
    words = "hydra/launcher=submitit_local", "data.limit=1", "drafter.min_n=0,1", "output_dir=a"
    done = cli("run", "-m", *words, "prompt=it's a, b")
    assert done.status == 1
    assert "first job to fail was 0: Choose 1 <= min_n" in done.err
    assert list(specdec.load_runs("a").runs["config.prompt"]) == ["it's a, b"]


def test_a_named_data_set_takes_a_local_copy(cli):
    Path("code.jsonl").write_text('{"task_id": "a/0", "prompt": "def f"}')
    assert cli("run", "data=humaneval", "data.path=code.jsonl", "output_dir=a").status == 0
    (row,) = specdec.load_runs("a").generations.itertuples()
    assert (row.prompt_id, row.task) == ("a/0", "HumanEval")
    assert row.prompt_length > len("Complete this Python function")
    assert "Give a local copy" in cli("run", "data=spec-bench").err
