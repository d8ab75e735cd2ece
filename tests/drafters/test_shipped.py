"""The trained drafters that come with the package."""

import json

import pytest
from support.doubles import decode
from support.tiny import write_checkpoint

import specdec
from drafters import DFlash2Drafter, ModelDrafter, MtpDrafter
from specdec.calibration import models
from specdec.options.config import compose_config

KINDS = {
    "fine-tune-mtp": MtpDrafter,
    "fine-tune-dflash2": DFlash2Drafter,
    "train-model": ModelDrafter,
}
PROMPT = "Ann has 12 apples. Bo has twice as many, and eats 5. How many have they together?"


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_small_and_was_made_by_its_experiment(kind):
    (folder,) = KINDS[kind].shipped
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 20e6
    config = compose_config([f"experiment={kind}"])
    setup = json.loads((folder / "training.json").read_text())["setup"]
    assert setup["train"].items() <= vars(config.train).items()
    assert setup["answers"]["max_tokens"] == config.max_tokens
    assert setup["answers"]["weights"] == config.target.weights


def test_the_small_models_calibration_statistics_ship_with_it():
    (folder,) = ModelDrafter.shipped
    update = ModelDrafter().loader.read(folder).digest[:16]
    (file,) = models.SHIPPED.glob("*+*")
    assert file.stem.endswith(f"+{update}")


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


def test_adapted_takes_an_update_only_where_it_fits(llama, relative, tmp_path, monkeypatch):
    target, base = specdec.load_target(llama), str(relative)
    other = specdec.load_target(write_checkpoint(tmp_path / "other", seed=5))
    prompts, trained = [f"abc{i}" for i in range(6)], tmp_path / "trained"
    specdec.train(ModelDrafter(base), target, prompts, trained, max_tokens=6, epochs=1)
    monkeypatch.setattr(ModelDrafter, "shipped", (trained,))
    drafter = ModelDrafter(base, adapted=True)
    for given, expected in [(target, ModelDrafter(trained)), (other, ModelDrafter(base))]:
        drafter.attach(given)
        expected.attach(given)
        assert (drafter.cost_key, drafter.taps) == (expected.cost_key, expected.taps)

    tapped, untapped = ModelDrafter(trained), ModelDrafter(trained, use_taps=False)
    guessing = ModelDrafter(trained, guesses=2)
    results = [decode(target, "abab" * 4, each) for each in (tapped, untapped, guessing)]
    assert results[0].tokens == results[1].tokens
    assert (bool(tapped.taps), untapped.taps) == (True, ())
    firsts = [[round.confidences[0] for round in result.rounds[:-1]] for result in results]
    assert firsts[2] == pytest.approx(firsts[0], abs=1e-2)
