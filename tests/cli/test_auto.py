import json
import shutil
from pathlib import Path

import pytest
import yaml
from support.tiny import write_checkpoint

import specdec
from specdec.checkpoints.checkpoint import Checkpoint, find_checkpoint
from specdec.cli import auto
from specdec.cli.arguments import shipped, split_arguments
from specdec.cli.build import build_drafter
from specdec.options.config import compose_config

NAMED = shipped("target")


def run(cli, *words):
    done = cli(
        "run", *words, "prompt=hi", "max_tokens=4", "gate=fixed", "output_dir=r", defaults=False
    )
    assert done.status == 0, done.err
    return done.err, yaml.safe_load(Path("r/config.yaml").read_text())


@pytest.fixture
def named(llama, relative, monkeypatch):
    """Makes `llama` a named target, whose first drafter does not fit it."""
    config = json.loads((llama / "config.json").read_text())
    entries = ["drafter=dflash2", f"drafter=model drafter.path={relative} drafter.weights=f32"]
    target = {
        "path": "owner/Tiny-1B",
        "shape": [config[k] for k in auto.SHAPE],
        "drafters": entries,
    }
    monkeypatch.setattr(auto, "shipped", lambda group: {"tiny": target})
    return entries


def test_a_copy_takes_the_first_that_fits_and_the_records_name_it(cli, llama, relative, named):
    assert (
        cli("quantize", f"target.path={llama}", "target.weights=q8", "output_dir=copy").status == 0
    )
    said, saved = run(cli, "target.path=copy")
    assert "passes over drafter=dflash2. No dflash2 drafter ships" in said
    assert f"drafter=auto takes {relative.name} f32 ({named[1]})" in said
    assert specdec.load_runs("r").runs.drafter[0] == f"{relative.name} f32"
    shutil.rmtree("r")
    assert run(cli, "target.path=copy", *named[1].split())[1] == saved
    assert specdec.auto_drafter(specdec.load_target("copy")).name == f"{relative.name} f32"


@pytest.mark.parametrize(
    ("card", "is_copy"),
    [
        ("", True),
        ("---\nbase_model: owner/Tiny-1B\n---", True),
        ("---\r\nbase_model:\r\n- someone/tiny_1b-4bit\r\n---", True),
        ("---\nbase_model: owner/Other-1B\n---", False),
    ],
)
def test_a_model_of_the_same_shape_may_be_another(llama, tmp_path, named, card, is_copy):
    folder = Path(shutil.copytree(llama, tmp_path / "copy"))
    (folder / "README.md").write_text(card)
    assert auto.listed_drafters(find_checkpoint(folder)) == [*named * is_copy, auto.LOOKUP]


def test_a_hub_copy_is_known_by_its_name_and_shape(llama, tmp_path, named):
    def listed(name, folder=llama):
        return auto.listed_drafters(Checkpoint(name, folder, "commit"))[:-1]

    assert listed("someone/Tiny-1B-4bit") == named
    assert listed("someone/Other-1B-4bit") == []
    assert listed("someone/Tiny-1B-4bit", write_checkpoint(tmp_path, num_hidden_layers=1)) == []
    (tmp_path / "mtp.safetensors").touch()
    assert listed("someone/Other-1B-4bit", tmp_path) == [auto.OWN_HEAD]


def test_another_model_gets_a_lookup(cli, llama):
    said, saved = run(cli, "target=smollm2-360m", f"target.path={llama}")
    assert "takes ngram" in said and "passes over" not in said
    assert saved["drafter"]["_target_"] == "drafters.NgramDrafter"


@pytest.mark.parametrize("word", ["drafter.path={}", "target.small_model={}", "experiment=mine"])
def test_an_option_of_the_small_model_chooses_it(cli, llama, relative, word):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(
        f"# @package _global_\ndrafter:\n  path: {relative}"
    )
    said, saved = run(cli, "--config-dir=own", f"target.path={llama}", word.format(relative))
    assert "drafter=auto" not in said and "auto" not in saved["drafter"]
    assert saved["drafter"]["path"] == str(relative)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run drafter.weights=q4", "takes no drafter.weights"),
        ("train", "cannot be trained"),
        ("run target.drafters=hydra.searchpath=[pkg://os]", "is no choice of a drafter"),
        ("run target.drafters=drafter.path=${oc.env:HOME}", "is no choice of a drafter"),
        ("run target.drafters=drafter._target_=os.system", "no source here shows"),
    ],
)
def test_refusals(cli, line, cause):
    done = cli(*line.split(), "drafter=auto")
    assert (done.status, done.err.count("\n")) == (1, 1) and cause in done.err


def test_every_listed_drafter_can_be_made():
    entries = {entry for name in NAMED.keys() - {"custom"} for entry in NAMED[name]["drafters"]}
    for entry in entries:
        words = split_arguments(["target.path=any/model", *entry.split()]).overrides
        assert isinstance(build_drafter(compose_config(words).drafter), specdec.Drafter)


def test_a_model_that_cannot_fit_is_not_downloaded(cli, tmp_path, mock_hub, monkeypatch):
    folder = write_checkpoint(tmp_path / "published", vocab_size=8192)
    mock_hub.publish(folder)
    size = (folder / "model.safetensors").stat().st_size  # in float32
    monkeypatch.setattr("specdec.loading.fitting.mx.get_active_memory", lambda: 0)
    monkeypatch.setattr("specdec.loading.fitting.memory_size", lambda: size // 3)
    with pytest.raises(specdec.SpecdecError, match=r"needs about .* with weights=bf16"):
        specdec.load_target("owner/model", weights="bf16")
    for command in ("generate", "run"):
        done = cli(command, "target.path=owner/model", "prompt=hi")
        assert done.status == 1 and "so it was not downloaded" in done.err
    assert not mock_hub.downloaded("*.safetensors")

    words = "target.path=owner/model", "target.weights=q8", "drafter=none", "prompt=hi"
    line = f"Downloading {size / 1e6:.0f} MB of weights from owner/model."
    assert cli("generate", *words).err.count(line) == 1
    assert "Downloading" not in cli("generate", *words).err
