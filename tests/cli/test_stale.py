"""A finished job is skipped only while all that it was made from, and made, is unchanged."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import specdec
from specdec.analysis.methods import find_methods

OWN = """
import specdec
from helper import COUNT

class Mine(specdec.Drafter):
    def __init__(self, table):
        self.token = int(open(table).read())

    def propose(self, state, width):
        return specdec.Draft([self.token] * COUNT)

class Head(__import__("drafters").MtpDrafter):
    pass
"""
COSTS = "draft_ms: {2: 1, 8: 2}\nverify_ms: {1: 10, 9: 12}\n"
QUICK = "target.path=model", "costs=costs.yaml", "prompt=abc", "max_tokens=4"
MINE = "drafter=none", "drafter._target_=mine.Mine", "+drafter.table=table.txt"
TRAIN = "train", "target.path=model", "data.path=p.txt", "max_tokens=4", "train.epochs=1"


@pytest.fixture
def fresh(cli, llama, tmp_path, monkeypatch):
    """Runs a command that must succeed, on the user's code as it now is."""
    shutil.copytree(llama, "model")
    files = {"mine.py": OWN, "helper.py": "COUNT = 1", "table.txt": "1", "costs.yaml": COSTS}
    for name, text in (files | {"p.txt": "a\nb\nc\n", "schema.json": '{"const": 1}'}).items():
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*words):
        monkeypatch.setattr("specdec.cli.build._loaded", {})
        importlib.invalidate_caches()
        done = cli(*words)
        for name in ("mine", "helper"):
            sys.modules.pop(name, None)
        assert done.status == 0, done.err
        return done

    return run


def edit(name):
    if name.endswith(".safetensors"):  # one number, which samples of the file would miss
        data = bytearray(Path(name).read_bytes())
        data[-1500] ^= 1
        Path(name).write_bytes(data)
    else:
        text = Path(name).read_text() if Path(name).exists() else "{{ messages[0].content }} 1"
        Path(name).write_text(text.replace("1", "2", 1))


def test_a_run_is_measured_again_after_any_edit(fresh):
    words = "run", *QUICK, *MINE, "grammar.json_schema=schema.json", "skip_finished=true"
    fresh(*words, "output_dir=a")
    inputs = "helper.py", "table.txt", "costs.yaml", "schema.json", "model/model.safetensors"
    for name in (*inputs, "model/chat_template.jinja", "a/generations.jsonl"):
        edit(name)
        assert "skipped" not in fresh(*words, "output_dir=a").out, name
    Path("unrelated.py").write_text("")
    assert "skipped" in fresh(*words, "output_dir=a").out
    assert len(list(Path("a").glob("earlier-*/summary.json"))) == 7


@pytest.mark.parametrize("damage", ["cut", "shared"])
def test_a_run_with_no_checksums_is_read_before_it_is_skipped(fresh, damage):
    words = "run", *QUICK, "skip_finished=true", "output_dir=a"
    fresh(*words)
    Path("a/checksums.json").unlink()
    assert "skipped" in fresh(*words).out
    if damage == "cut":
        Path("a/rounds.parquet").write_bytes(Path("a/rounds.parquet").read_bytes()[:500])
    else:
        line = json.loads(Path("a/generations.jsonl").read_text()) | {"shared_cores": True}
        Path("a/generations.jsonl").write_text(json.dumps(line))
    assert "skipped" not in fresh(*words).out
    assert not specdec.load_runs("a").generations.shared_cores.any()


def test_a_report_keeps_other_code_and_commits_apart(fresh):
    for repeat in range(4):
        fresh("run", *QUICK, *MINE, f"repeat={repeat}", f"output_dir=runs/{repeat}")
        if repeat == 1:
            edit("helper.py")
    Path("runs/3/checksums.json").unlink()
    manifest = json.loads(Path("runs/3/manifest.json").read_text())
    Path("runs/3/manifest.json").write_text(json.dumps(manifest | {"commit": "abcdef012"}))
    methods = find_methods(specdec.load_runs("runs"))
    assert [list(method.runs.run) for method in methods] == [["0", "1"], ["2"], ["3"]]
    assert f"code {manifest['code_digest'][:7]}" in methods[1].label
    assert "commit abcdef0" in methods[2].label


def test_a_trace_is_made_again_if_it_is_damaged(fresh):
    words = "trace", "target.path=model", "prompt=abc", "skip_finished=true", "output_dir=a"
    fresh(*words)
    assert "skipped" in fresh(*words).out
    Path("a/trace.parquet").write_bytes(b"")
    assert "skipped" not in fresh(*words).out
    assert specdec.load_trace("a").outputs


@pytest.mark.cpu_only("a GPU adds gradients in no fixed order")
def test_training_and_what_it_makes(fresh, cli):
    words = *TRAIN, "drafter=mtp", "drafter._target_=mine.Head", "output_dir=head"
    run = "run", *QUICK, "drafter=mtp", "drafter.path=head", "skip_finished=true", "output_dir=a"
    fresh(*words), fresh(*run)
    tap = Path("head/answers/00000/tap_final.safetensors")
    states, weights = safetensors.numpy.load_file(tap), Path("head/mtp.safetensors").read_bytes()
    Path("head/README.md").write_text("My own card")
    assert "Step" not in fresh(*words).err
    assert "skipped" in fresh(*run).out

    edit("head/mtp.safetensors"), edit(str(tap))
    assert "mtp.safetensors is missing or damaged" in cli(*run).err
    fresh(*words)
    assert Path("head/mtp.safetensors").read_bytes() == weights
    np.testing.assert_array_equal(safetensors.numpy.load_file(tap)["bfloat16"], states["bfloat16"])
    assert Path("head/earlier-1/README.md").read_text() == "My own card"

    edit("helper.py")
    assert "Step" in fresh(*words).err
    quantize = "quantize", "target.path=model", "target.weights=q4", "output_dir=q4"
    fresh(*quantize)
    edit("model/chat_template.jinja")
    for command in (words, quantize):
        sys.modules["specdec.cli.build"]._loaded.clear()
        assert "digest=" in cli(*command).err
    sys.modules.pop("mine"), sys.modules.pop("helper")
