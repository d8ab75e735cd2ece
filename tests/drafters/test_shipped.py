"""The trained drafters that come with the package."""

import json

import pytest
from doubles import decode
from hydra import compose, initialize_config_module

import specdec
from drafters import DFlash2Drafter, MtpDrafter
from specdec.cli.config import read_config

KINDS = {"mtp": MtpDrafter, "dflash2": DFlash2Drafter}
PROMPT = "Ann has 12 apples. Bo has twice as many, and eats 5. How many have they together?"


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_small_and_was_made_by_its_experiment(kind):
    (folder,) = KINDS[kind].shipped
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 20e6
    with initialize_config_module("specdec.configs", version_base="1.3"):
        config = read_config(compose("config", [f"experiment=train-{kind}"]))
    setup = json.loads((folder / "training.json").read_text())["setup"]
    assert setup["train"].items() <= config.train.items()
    assert setup["answers"]["max_tokens"] == config.max_tokens
    assert setup["answers"]["weights"] == config.target.weights


@pytest.mark.download
def test_on_their_target_they_are_accepted():
    target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
    plain = decode(target, PROMPT, max_tokens=48, end_tokens=None)
    for kind, least in [(MtpDrafter, 2.0), (DFlash2Drafter, 1.7)]:
        result = decode(target, PROMPT, kind(), max_tokens=48, end_tokens=None)
        assert result.tokens == plain.tokens
        assert len(result.tokens) / len(result.rounds) > least


def test_on_another_target_they_are_refused(target):
    with pytest.raises(specdec.SpecdecError, match="made for HuggingFaceTB/SmolLM2-360M"):
        MtpDrafter(MtpDrafter.shipped[0]).attach(target)
