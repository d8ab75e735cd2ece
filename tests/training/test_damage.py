"""One changed bit, in any file that training or a drafter reads back, is noticed."""

import shutil

import numpy as np
import pytest
from support.tiny import random_tokens

import specdec
from drafters import DFlash2Drafter, DFlashDrafter, ModelDrafter, MtpDrafter
from specdec import Request, SpecdecError
from specdec.learned.export import export_drafter
from specdec.store.checksums import changed_files, read_checksums
from specdec.store.snapshots import read_snapshot, write_snapshot
from specdec.training import distillation
from specdec.training.answers import collect_answers
from specdec.training.shards import AnswersFolder

PROMPTS = [random_tokens(4, seed=i) for i in range(5)]
BRIEF = {"max_tokens": 8, "epochs": 2, "evaluations": 1, "vocabulary": 32}


def flip_a_bit(file, place=None):
    """By default in the last digit of a JSON file, which leaves it valid, or late in any other."""
    data = bytearray(file.read_bytes())
    if place is None:
        place = max(map(data.rfind, b"0123456789")) if file.suffix == ".json" else -3
    data[place] ^= 1
    file.write_bytes(data)


def test_a_snapshot_is_refused_or_unchanged_whichever_byte_is_hit(tmp_path):
    arrays = {"a": np.arange(4, dtype=np.int32), "b": np.ones((2, 1), np.float32)}
    write_snapshot(file := tmp_path / "snapshot", arrays, {"state": "[12]"})
    refused = 0
    for place in range(size := file.stat().st_size):
        flip_a_bit(file, place)
        try:
            read, texts = read_snapshot(file, "")
            np.testing.assert_equal((read, texts["state"]), (arrays, "[12]"))
        except SpecdecError:
            refused += 1
        flip_a_bit(file, place)
    assert size - 10 < refused <= size


def test_a_damaged_checkpoint_is_not_resumed_from(teacher, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(distillation, "rate_at", lambda step, steps: 1 / (1 - step))
        specdec.train(MtpDrafter(), teacher, PROMPTS, tmp_path, checkpoint_seconds=0, **BRIEF)
    flip_a_bit(tmp_path / "checkpoint.safetensors")
    with pytest.raises(SpecdecError, match=r"checkpoint\.safetensors is damaged.*Delete it"):
        specdec.train(MtpDrafter(), teacher, PROMPTS, tmp_path, **BRIEF)


def test_answers_that_a_crash_left_unlisted_are_made_again(teacher, tmp_path, monkeypatch):
    given = teacher, [("", prompt) for prompt in PROMPTS], tmp_path, [0], Request([], 6)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(AnswersFolder, "record", lambda *_: 1 / 0)
        collect_answers(*given)
    whole = (file := tmp_path / "00000/tap_0.safetensors").read_bytes()
    flip_a_bit(file)
    collect_answers(*given)
    assert file.read_bytes() == whole


def test_a_trained_or_exported_drafter_is_checked_as_it_loads(teacher, tmp_path):
    specdec.train(drafter := DFlashDrafter(), teacher, PROMPTS, tmp_path / "trained", **BRIEF)
    export_drafter(drafter, teacher, tmp_path / "exported")
    names = ["trained/draft_vocab.json"]
    names += [
        f"{f}/{n}" for f in ("trained", "exported") for n in ("config.json", "model.safetensors")
    ]
    for file in map(tmp_path.joinpath, names):
        copy = shutil.copytree(file.parent, tmp_path / "copy", dirs_exist_ok=True)
        DFlashDrafter(copy).attach(teacher)
        flip_a_bit(copy / file.name)
        with pytest.raises(SpecdecError, match=f"{file.name} is missing or damaged"):
            DFlashDrafter(copy).attach(teacher)
        shutil.rmtree(copy)


@pytest.mark.parametrize("kind", [MtpDrafter, DFlash2Drafter, ModelDrafter])
def test_the_drafters_that_ship_are_as_listed(kind):
    (folder,) = kind.shipped
    listed = read_checksums(folder / "checksums.json")
    assert len(listed) == 3
    assert changed_files(folder, listed) == []
