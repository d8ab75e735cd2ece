"""No held-out prompt is trained on."""

import json

import pytest
from support.tiny import random_tokens

import specdec
from drafters import MtpDrafter
from specdec.learned.batch import Example
from specdec.training import distillation, trainer
from specdec.training.corpus import Corpus


class Answers(list):
    """A letter stands for a prompt. Each answer differs, as under sampling."""

    def __init__(self, letters):
        super().__init__(Example([ord(c), i, i], 1, {}, c) for i, c in enumerate(letters))
        self.without_taps = self


def split(corpus):
    (trained,) = corpus.batches(10**6, 1, seed=0)
    return [
        "".join(e.category for e in part)
        for part in (corpus.held_out(), corpus.read(sorted(trained)))
    ]


@pytest.mark.parametrize(
    ("letters", "held_out", "trained"),
    [
        ("abcdefghij", "ab", "cdefghij"),
        ("aabcdefghijbcc", "ab", "cdefghijcc"),
        ("ab" * 9, "a", "b" * 9),
    ],
)
def test_the_split_is_by_prompt_and_stays_on_resuming(letters, held_out, trained):
    corpus = Corpus(Answers(letters), 96)
    assert split(corpus) == split(Corpus(Answers(letters), 96, corpus.sizes)) == [held_out, trained]


def test_one_prompt_many_times_is_refused():
    with pytest.raises(specdec.SpecdecError, match="different prompts"):
        Corpus(Answers("a" * 9), 96)


def test_a_released_training_keeps_its_batches_and_is_scored_on_what_it_never_saw():
    corpus = Corpus(Answers("abcdefghia"), 96, {"prompts": 8, "held_out_prompts": 2})
    again = Corpus(Answers("abcdefghia"), 96, corpus.sizes)
    assert split(corpus) == split(again) == ["b", "cdefghia"]


def test_one_that_saw_every_prompt_resumes_and_claims_nothing(teacher, tmp_path, monkeypatch):
    prompts = [random_tokens(4, seed=i) for i in range(2)] * 5
    rate_at, steps = distillation.rate_at, []
    options = {"max_tokens": 6, "epochs": 1, "batch_tokens": 5, "checkpoint_seconds": 0}

    def stop_once(step, total):
        steps.append(step)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return rate_at(step, total)

    monkeypatch.setattr(distillation, "rate_at", stop_once)
    with monkeypatch.context() as patch:  # as the release split them
        patch.setattr(trainer, "Corpus", lambda *given: Corpus(*given[:2], {"prompts": 8}))
        with pytest.raises(KeyboardInterrupt):
            specdec.train(MtpDrafter(), teacher, prompts, tmp_path, **options)
    specdec.train(MtpDrafter(), teacher, prompts, tmp_path, **options)
    record = json.loads((tmp_path / "training.json").read_text())
    assert (steps[:4], record["data"]["prompts"], record["evaluations"]) == ([0, 1, 2, 2], 8, [])
    assert "held-out" not in (tmp_path / "README.md").read_text()
