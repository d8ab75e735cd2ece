"""The guide to writing a drafter works as it is printed, with a tiny model as its target."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from tiny import random_tokens

import specdec

GUIDE = (Path(__file__).parents[2] / "docs/your-own-drafter.md").read_text()
PAIRS, USE_PAIRS, CELL = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
RUN_PAIRS, TRAIN_CELL, RUN_CELL = re.findall(r"^specdec (.*)", GUIDE, re.MULTILINE)


@pytest.fixture
def follow(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "pairs.py").write_text(PAIRS)
    (tmp_path / "cell.py").write_text(CELL)

    def run(command, *more):
        words = shlex.split(command.replace("target=smollm2-135m", f"target.path={llama}"))
        done = cli(*words, "max_tokens=24", *more, defaults=False)
        assert done.status == 0, done.err
        return done.out

    yield run
    for name in ("pairs", "cell"):
        sys.modules.pop(name, None)


def test_the_drafter_with_no_weights(follow, llama, monkeypatch):
    assert re.search(r"PairDrafter .* 3/3", follow(RUN_PAIRS))
    monkeypatch.setattr("specdec.conformance.NEW_TOKENS", 64)
    exec(USE_PAIRS.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(llama)), names := {})
    assert names["result"].tokens


def test_the_learned_drafter(follow, llama, tmp_path):
    texts = ["".join(chr(97 + t % 26) for t in random_tokens(3, seed)) for seed in range(40)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": t}) for t in texts))
    options = ["train.batch_tokens=64", "train.epochs=4", "train.learning_rate=0.03"]
    trained = follow(TRAIN_CELL, *options)
    assert trained.split()[-3:] == RUN_CELL.split()[-3:]
    record = json.loads((tmp_path / "cell/training.json").read_text())
    assert record["evaluations"][-1]["by_position"][0] > 0.15  # chance is 1 in 64
    assert follow("train cell/config.yaml output_dir=cell") == trained
    assert re.search(r"CellDrafter .* 3/3", follow(RUN_CELL))
    specdec.check_drafter(sys.modules["cell"].CellDrafter("cell"), specdec.load_target(llama))
