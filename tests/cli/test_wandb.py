"""With the real client, offline. What it logged is read back from its own files."""

import json
import os
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import pytest
import wandb
from omegaconf import OmegaConf
from wandb.proto.wandb_internal_pb2 import Record

from specdec.runs.writer import RunWriter

BLOCK = 32768  # wandb writes LevelDB's log format, after a header of 7 bytes


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    yield
    wandb.teardown()


def read_log(path):
    data, at, parts, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            records.append(Record.FromString(parts))
            parts = b""
    return records


def logged(folder):
    wandb.teardown()
    runs = []
    for path in Path(folder).glob("wandb/offline-run-*/*.wandb"):
        records = read_log(path)

        def of(kind, records=records):
            return [getattr(r, kind) for r in records if r.WhichOneof("record_type") == kind]

        run = of("run")[0]
        history = [
            {
                item.nested_key[0] if item.nested_key else item.key: item.value_json
                for item in h.item
            }
            for h in of("history")
        ]
        runs.append(
            {
                "name": run.display_name,
                "id": run.run_id,
                "group": run.run_group,
                "config": {i.key: json.loads(i.value_json) for i in run.config.update},
                "exit": of("exit")[0].exit_code,
                "history": history,
                "host": run.host,
                "git": str(run.git),
                "environment": of("environment"),
                "saved": [f.path for r in of("files") for f in r.files if "media" not in f.path],
                "files": {entry.path for a in of("artifact") for entry in a.manifest.contents},
            }
        )
    return sorted(runs, key=lambda run: run["name"])


def test_a_sweep_whose_last_job_fails(cli):
    for words in (["init"], ["remote", "add", "origin", "https://example.invalid/private.git"]):
        subprocess.run(["git", *words], check=True, capture_output=True)
    words = "-m", "drafter=synthetic", "drafter.acceptance=0.5,1,7", "gate=fixed", "data.limit=2"
    assert cli("run", *words, "logger=wandb", "output_dir=a").status == 1
    runs = logged("a")
    names = [f"drafter.acceptance={value}" for value in ("0.5", "1", "7")]
    assert [(run["name"], run["exit"]) for run in runs] == list(zip(names, (0, 0, 1), strict=True))
    assert (len({run["id"] for run in runs}), len({run["group"] for run in runs})) == (3, 1)

    for folder, run in zip(("a/0", "a/1"), runs, strict=False):
        summary = json.loads(Path(folder, "summary.json").read_text())
        assert float(run["history"][0]["speedup"]) == summary["speedup"]
        assert "acceptance_by_position" in run["history"][0]
        assert {"generations.jsonl", "rounds.parquet"} < run["files"]
        run["config"].pop("_wandb", None)
        assert run["config"] == OmegaConf.to_object(OmegaConf.load(f"{folder}/config.yaml"))
        assert not any(mark in json.dumps(run["config"]) for mark in ("${", "???", "wandb"))
        assert (run["host"], run["git"], run["environment"], run["saved"]) == ("", "", [], [])
    assert Path("a/wandb/.gitignore").read_text() == "*\n"

    cli("run", *words, "logger=wandb", "output_dir=a")  # the finished jobs are not logged twice
    assert [run["id"] for run in logged("a")] == [run["id"] for run in (*runs, runs[2])]


def test_arms_with_the_same_further_drafter_are_logged_apart(cli):
    words = "--compare", "gate=fixed", "gate.width=1,2", "+drafter@also.more=suffix", "prompt=Hi"
    assert cli("run", *words, "logger=wandb", "output_dir=a").status == 0
    (run,) = logged("a")
    keys = {key for step in run["history"] for key in step if key.endswith("/speedup")}
    assert keys == {f"{arm}/speedup" for arm in ("0", "0-more", "1", "1-more")}


def test_a_resume_continues_its_run_and_another_job_does_not(cli, monkeypatch):
    words = "run", "data.limit=2", "name=Lookup", "logger=wandb", "output_dir=a"
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "finish", Mock(side_effect=KeyboardInterrupt))
        assert cli(*words).status == 130
    assert cli(*words, "max_tokens=5").status == 1  # the folder is refused
    assert "Resuming" in cli(*words).err
    assert "Starting again" in cli(*words).err
    exits = defaultdict(list)
    for run in logged("a"):
        assert run["name"] == "Lookup"
        exits[run["id"]].append(run["exit"])
    assert sorted(map(sorted, exits.values())) == [[0], [0, 1], [1]]


@pytest.mark.parametrize("given", ["prompt=xyzzy plugh", "data.path=p.txt"])
def test_no_prompt_is_uploaded(cli, tmp_path, given):
    Path("p.txt").write_text("xyzzy plugh")
    assert cli("run", given, "record_tokens=true", "logger=wandb", "output_dir=a").status == 0
    assert "xyzzy" in Path("a/prompt_texts.jsonl").read_text()
    (run,) = logged("a")
    staged = [*Path("a/wandb").rglob("*"), *(tmp_path / "WANDB_DATA_DIR").rglob("*")]
    contents = [file.read_bytes() for file in staged if file.is_file()]
    assert "config.yaml" in run["files"] and any(b"\nmax_tokens: 12" in data for data in contents)
    assert not any(b"xyzzy" in data for data in contents)


def test_a_replay_logs_what_ran(cli):
    assert cli("trace", "prompt=Hi", "output_dir=t").status == 0
    assert cli("replay", "trace=t", "logger=wandb", "output_dir=a", defaults=False).status == 0
    (run,) = logged("a")
    assert run["config"]["max_tokens"] == 12
    assert run["config"]["drafter"]["_target_"] == "drafters.NgramDrafter"


def test_training_logs_its_loss(cli):
    Path("p.txt").write_text("\n".join(f"prompt {i}" for i in range(12)))
    words = "drafter=mtp", "data.path=p.txt", "train.batch_tokens=32", "train.epochs=1"
    assert cli("train", *words, "logger=wandb", "output_dir=a").status == 0
    (run,) = logged("a")
    steps = json.loads(Path("a/training.json").read_text())["steps"]
    assert sum("loss" in row for row in run["history"]) == steps
    assert "tokens_per_round" in run["history"][-1]
    assert "training.json" in run["files"]
    assert cli("train", *words, "logger=wandb", "output_dir=a").status == 0
    assert len(logged("a")) == 1


@pytest.mark.parametrize("part", ["init", "Artifact"])
def test_a_fault_in_wandb_loses_nothing(cli, monkeypatch, part):
    words = "run", "-m", "data.limit=1", "logger=wandb", "output_dir=a"
    with monkeypatch.context() as patch:
        patch.setattr(wandb, part, lambda *args, **options: 1 / 0)
        done = cli(*words)
    assert (done.status, done.err.count("wandb failed")) == (0, 1)
    assert len(list(Path("a/0").iterdir())) == 8
    assert "skipped" in cli(*words).out
    assert any("summary.json" in run["files"] for run in logged("a"))


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ("base_url = https://own.invalid", "online"),
        ("base_url = https://other.invalid", "offline"),
        ("base_url = https://own.invalid\nmode = offline", "offline"),  # after `wandb offline`
    ],
)
def test_it_is_online_if_logged_in_to_its_own_host(cli, tmp_path, monkeypatch, settings, mode):
    (tmp_path / "NETRC").write_text(f"machine own.invalid login user password {'0' * 40}\n")
    (tmp_path / "WANDB_CONFIG_DIR").mkdir()
    (tmp_path / "WANDB_CONFIG_DIR/settings").write_text(f"[default]\n{settings}\n")
    asked = {}
    monkeypatch.setattr(wandb, "init", lambda **options: asked.update(options) or 1 / 0)
    monkeypatch.setattr(wandb, "setup", wandb.sdk.wandb_setup.singleton)  # starts no service
    # Its greeting would ask the host for the user's name.
    monkeypatch.setattr("wandb.sdk.wandb_login._print_logged_in_message", Mock())
    cli("run", "drafter.min_n=0", "logger=wandb", "output_dir=a")
    assert (asked["mode"], asked["resume"]) == (mode, "allow" if mode == "online" else None)


def test_wandb_is_not_even_imported_unless_asked_for(llama, tmp_path):
    code = "import sys, specdec.cli.main as m; m.main(sys.argv[1:]); print('wandb' in sys.modules)"
    words = ["generate", f"target.path={llama}", "drafter=none", "prompt=hi", "max_tokens=1"]
    assert subprocess.check_output([sys.executable, "-c", code, *words]).endswith(b"\nFalse\n")
