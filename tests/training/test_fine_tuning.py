import json

import numpy as np
import pytest
from scipy.special import log_softmax
from support import drafter_cases as cases
from support.drafter_files import CASES, CLASSES, draft_along_the_text, load_case, write_target
from support.tiny import random_tokens

import specdec
from drafters import DFlashDrafter, ModelDrafter, MtpDrafter
from specdec import SpecdecError

PROMPTS = [random_tokens(4, seed=i) for i in range(5)]
BRIEF = {"max_tokens": 12, "evaluations": 1, "weights": "f32", "vocabulary": None}
TRAINABLE = [case for case in CASES if "experts" not in case]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return specdec.load_target(write_target(tmp_path_factory.mktemp("deep")), weights="f32")


@pytest.mark.parametrize("case", TRAINABLE)
def test_it_starts_as_the_published_drafter(case, deep, tmp_path, monkeypatch):
    published, tuned = load_case(case, tmp_path / "init"), CLASSES[cases.read_fixture(case)[0]]()
    options = BRIEF | {"epochs": 1, "learning_rate": 1e-9}
    specdec.train(tuned, deep, PROMPTS, tmp_path / "out", init=published.loader.path, **options)
    found = draft_along_the_text(tuned, deep, monkeypatch)["logits"]
    expected = cases.read_fixture(case)[3]["logits"]
    np.testing.assert_allclose(log_softmax(found, -1), log_softmax(expected, -1), atol=2e-3)


@pytest.mark.parametrize("case", ["mtp-qwen", "dflash2", "dspark-gated", "eagle3-speculators"])
def test_it_lowers_the_loss_and_keeps_a_head_of_its_own(case, deep, tmp_path):
    published, tuned = load_case(case, tmp_path / "init"), CLASSES[cases.read_fixture(case)[0]]()
    options = BRIEF | {"epochs": 12, "evaluations": 12, "init": published.loader.path}
    report = specdec.train(tuned, deep, PROMPTS, tmp_path / "out", **options)
    assert report.evaluations[-1]["loss"] < 0.8 * report.evaluations[0]["loss"]
    before, after = (d.loader.open(deep, d.name).tensors for d in (published, tuned))
    unchanged = {name for name in after if np.array_equal(before[name], after[name])}
    assert unchanged == before.keys() & {"lm_head.weight", "embed_tokens.weight", "d2t"}


@pytest.mark.parametrize("kind", ["dflash", "model"])
def test_one_of_ours_goes_on_from_its_quantised_weights(kind, teacher, relative, tmp_path):
    def train(folder, **options):
        drafter = (
            DFlashDrafter() if kind == "dflash" else ModelDrafter(relative, recipe={"rank": 64})
        )
        return specdec.train(drafter, teacher, PROMPTS, tmp_path / folder, **BRIEF | options)

    first = train("first", epochs=20, evaluations=20, weights="q8")
    second = train("second", epochs=1, init=tmp_path / "first")
    assert second.evaluations[0]["loss"] < 0.6 * first.evaluations[0]["loss"]
    assert "quantization" not in json.loads((tmp_path / "second/config.json").read_text())
    with pytest.raises(SpecdecError, match="other options"):
        train("second", epochs=1)


def test_what_cannot_be_fine_tuned_is_refused(deep, tmp_path):
    for case, drafter, cause in [
        ("dflash2", DFlashDrafter(), "Use drafter=dflash2"),
        ("mtp-qwen-experts", MtpDrafter(), "experts"),
    ]:
        init = load_case(case, tmp_path / case).loader.path
        with pytest.raises(SpecdecError, match=cause):
            specdec.train(drafter, deep, PROMPTS, tmp_path / "out", init=init)
        assert not (tmp_path / "out").exists()
