"""Heads that hear lookup's guess."""

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file
from support.doubles import decode
from support.tiny import random_tokens

import specdec
from drafters import DFlash2Drafter, MtpDrafter, lookup_bias
from specdec.learned import Example
from specdec.learned.export import export_drafter

pytestmark = pytest.mark.slow_on_stock

PROMPTS = [random_tokens(4, seed=i) for i in range(5)]
BRIEF = {"max_tokens": 12, "epochs": 1, "evaluations": 1, "weights": "f32", "vocabulary": None}
KINDS = [MtpDrafter, DFlash2Drafter]
LOOKUP = {"lookup": True}


@pytest.fixture(scope="module")
def teacher(llama):
    return specdec.load_target(llama, weights="f32", threads=1)


def drafts(teacher, drafter, prompt):
    result = decode(teacher, prompt, drafter, 3, max_tokens=20, end_tokens=None)
    return [(round.accepted, round.confidences) for round in result.rounds]


def copied(text):
    """By a plain search: what followed the latest use of the text's longest ending, up to 4."""
    for n in range(4, 0, -1):
        for end in range(len(text) - 1, n - 1, -1):
            if text[end - n : end] == text[-n:]:
                return text[end]
    return None


@pytest.mark.parametrize("kind", KINDS)
def test_fine_tuning_adds_a_bias_that_at_first_changes_nothing(kind, teacher, tmp_path):
    specdec.train(plain := kind(), teacher, PROMPTS, tmp_path / "plain", **BRIEF)
    options = BRIEF | {"init": tmp_path / "plain", "learning_rate": 1e-9}
    specdec.train(biased := kind(recipe=LOOKUP), teacher, PROMPTS, tmp_path / "out", **options)
    for ours, theirs in zip(
        *(drafts(teacher, d, PROMPTS[0] * 3) for d in (biased, plain)), strict=True
    ):
        assert ours[0] == theirs[0]
        assert ours[1] == pytest.approx(theirs[1], abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_guess_is_the_same_in_training_and_in_a_draft(kind, teacher, tmp_path, monkeypatch):
    guesses_in, in_draft, checked = lookup_bias.guesses_in, lookup_bias.LookupBias.in_draft, set()

    def check_batch(batch, head):
        guesses = guesses_in(batch, head)
        for row in batch.anchors:
            text = batch.tokens[row - batch.position[row] : row + 1].tolist()
            column, length = guesses[row]
            assert (column if length else None) == copied(text)
            checked.add(("training", bool(length)))
        return guesses

    def check_draft(self, state, paths, x, logits):
        biased = in_draft(self, state, paths, x, logits)
        if not paths[0]:
            guess = copied(list(state.context.tokens))
            changed = np.flatnonzero(np.array(biased != logits)).tolist()
            assert changed == ([] if guess is None else [guess])
            checked.add(("draft", guess is not None))
        return biased

    monkeypatch.setattr(lookup_bias, "guesses_in", check_batch)
    monkeypatch.setattr(lookup_bias.LookupBias, "in_draft", check_draft)
    prompts = [random_tokens(3, seed=i) * 2 + random_tokens(30, seed=9 + i) for i in range(5)]
    specdec.train(drafter := kind(recipe=LOOKUP), teacher, prompts, tmp_path, **BRIEF)
    decode(teacher, prompts[0], drafter, 3, max_tokens=20, end_tokens=None)
    assert len(checked) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_the_drafters_contract(kind, teacher, tmp_path):
    specdec.train(kind(recipe=LOOKUP), teacher, PROMPTS, tmp_path, **BRIEF | {"vocabulary": 32})
    specdec.check_drafter(drafter := kind(tmp_path), teacher)
    plain = decode(teacher, PROMPTS[0] * 3, max_tokens=20, end_tokens=None)
    assert (
        decode(teacher, PROMPTS[0] * 3, drafter, max_tokens=20, end_tokens=None).tokens
        == plain.tokens
    )


def test_an_export_leaves_it_out(teacher, tmp_path):
    specdec.train(
        drafter := DFlash2Drafter(recipe=LOOKUP), teacher, PROMPTS, tmp_path / "a", **BRIEF
    )
    export_drafter(drafter, teacher, tmp_path / "out")
    assert "lookup_bias.weight" in load_file(tmp_path / "a/model.safetensors")
    assert "lookup_bias.weight" not in load_file(tmp_path / "out/model.safetensors")
    assert drafts(teacher, DFlash2Drafter(tmp_path / "out"), PROMPTS[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_one_goes_on_learning_its_bias(kind, teacher, tmp_path):
    def bias_in(folder):
        tensors = mx.load(str(tmp_path / folder / kind.tensor_files[0]))
        return next(x for name, x in tensors.items() if name.endswith("lookup_bias.weight"))

    specdec.train(kind(recipe=LOOKUP), teacher, PROMPTS, tmp_path / "first", **BRIEF)
    tuner = specdec.FineTuner(kind(tmp_path / "first"), teacher)
    request = specdec.Request(random_tokens(200), 14, end_tokens=())
    (result,) = specdec.Engine(teacher, taps=tuner.taps).generate([request])
    tuner.step([Example(result.prompt_tokens + result.tokens, 200, result.taps)])
    tuner.save(tmp_path / "second")
    assert not mx.allclose(bias_in("first"), bias_in("second"), rtol=0.02)
