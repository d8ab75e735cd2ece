"""Lookups draft for the small model, which then gives the same drafts in fewer steps."""

import pytest
from support.doubles import decode, spy_on_passes
from support.tiny import random_tokens

from drafters import MixDrafter, ModelDrafter, NgramDrafter
from drafters.ngram import Index
from specdec import FixedGate, SpecdecError

pytestmark = pytest.mark.slow_on_stock


@pytest.mark.parametrize("kind", ["chain", "tree", "mix", "vocabulary"])
def test_guesses_spare_steps_and_change_no_draft(target, relative, monkeypatch, kind):
    # The prompt has the start of its own continuation, so some guesses are right.
    prompt = random_tokens(6)
    prompt += decode(target, prompt, max_tokens=30).tokens

    def rounds_and_steps(guesses):
        vocabulary = 48 if kind == "vocabulary" else None
        model = ModelDrafter(relative, "f32", draft_vocab=vocabulary, guesses=guesses)
        drafter = MixDrafter([NgramDrafter(), model]) if kind == "mix" else model
        drafter.attach(target)
        steps = spy_on_passes(monkeypatch, model.model)
        gate = FixedGate(4, nodes=8 * (kind != "chain"), beam=1)
        rounds = decode(target, prompt, drafter, gate=gate, max_tokens=60).rounds
        return rounds, len(steps)

    (plain, plain_steps), (guessed, steps) = rounds_and_steps(0), rounds_and_steps(2)
    assert [(r.accepted, r.rejected) for r in guessed] == [(r.accepted, r.rejected) for r in plain]
    for ours, theirs in zip(guessed, plain, strict=True):
        assert ours.confidences == pytest.approx(theirs.confidences, abs=1e-3)
    assert len({r.accepted for r in plain}) > 2
    assert steps < plain_steps


def test_a_lookup_goes_on_from_a_draft():
    index = Index([1, 2, 3, 4, 9, 1], range(3, 1, -1))
    assert index.follow([], 2) == ([], 0)
    assert index.follow([2, 3], 6) == ([4, 9, 1, 2, 3, 4], 3)


@pytest.mark.parametrize("guesses", [-1, 1.5, 1000])
def test_a_bad_count_is_refused(guesses):
    with pytest.raises(SpecdecError, match="guesses"):
        ModelDrafter(guesses=guesses)
