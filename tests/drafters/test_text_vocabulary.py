"""A draft vocabulary that follows the text, against the whole vocabulary's logits."""

import json

import numpy as np
import pytest
from support import drafter_cases as cases
from support.doubles import decode
from support.drafter_files import draft_along_the_text, load_case
from support.tiny import oracle_logits, random_tokens

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter
from specdec import SpecdecError
from specdec.learned import Head
from specdec.speculation.forcing import TeacherForcing

CORE = list(range(1, 64, 8))


@pytest.mark.parametrize("most", [3, 64])
@pytest.mark.parametrize("case", ["mtp-qwen", "dflash-scaled", "dspark-rnn", "eagle3-original"])
def test_the_latest_tokens_get_their_own_logits(case, most, deep, tmp_path, monkeypatch):
    (tmp_path / "draft_vocab.json").write_text(json.dumps({"ids": CORE, "text_vocab": most}))
    found = draft_along_the_text(load_case(case, tmp_path), deep, monkeypatch)["logits"][:, 0]
    whole = cases.read_fixture(case)[3]["logits"][:, 0]
    for anchor, ours, theirs in zip(cases.ANCHORS, found, whole, strict=True):
        added = []
        for token in cases.TOKENS[: anchor + 1]:
            if token not in CORE + added and np.isfinite(theirs[token]):
                added = [*added, token][-most:]
        ids = sorted(token for token in CORE + added if np.isfinite(theirs[token]))
        assert np.flatnonzero(np.isfinite(ours)).tolist() == ids
        np.testing.assert_allclose(ours[ids], theirs[ids], atol=2e-3)


def test_the_targets_top_choices_join_it_live_and_in_teacher_forcing(target, llama, monkeypatch):
    prompt, seen, draw = random_tokens(3), {}, Head.draw

    def spy(head, logits, context, draft=(), ids=None):
        seen[len(context.tokens)] = set(head.ids.tolist())
        return draw(head, logits, context, draft, ids)

    monkeypatch.setattr(Head, "draw", spy)
    drafter = ModelDrafter(target, draft_vocab=2)
    text = prompt + decode(target, prompt, drafter, width=2, max_tokens=12).tokens
    best = np.argsort(oracle_logits(llama, text))[:, -3:]
    expected = {n: {0, 1, *text[:n], *best[2 : n - 1].ravel().tolist()} for n in seen}
    assert len(seen) > 2
    assert seen == expected
    taps = target.prefill(target.new_cache(), text[:-1], ["final"]).taps
    for given in ({}, taps):
        seen.clear()
        forced = TeacherForcing(drafter, target, text, len(prompt), given)
        for length in expected:
            forced.advance(length - len(forced.cursor.context.tokens))
            drafter.propose(forced.cursor.catch_up(), 1)
        assert seen == expected


def test_it_wins_back_what_a_small_core_loses(target):
    def rounds(**options):
        return len(decode(target, random_tokens(30), ModelDrafter(target, **options)).rounds)

    assert rounds() <= rounds(draft_vocab=4) < 0.7 * rounds(draft_vocab=4, text_vocab=0)


@pytest.mark.parametrize("kind", ["model", "mix", "mtp-llama", "dflash2", "dspark-gated"])
def test_it_keeps_the_contract(kind, any_deep, relative, tmp_path):
    options = {"draft_vocab": 8, "text_vocab": 12}
    drafter = ModelDrafter(relative, **options)
    if kind != "model":
        drafter = (
            MixDrafter([NgramDrafter(), drafter])
            if kind == "mix"
            else load_case(kind, tmp_path, **options)
        )
    specdec.check_drafter(drafter, any_deep)
    assert drafter.top_choices == 3


@pytest.mark.parametrize("options", [{"draft_vocab": 0}, {"text_vocab": -1}, {"text_vocab": "a"}])
def test_bad_sizes_are_refused(options):
    with pytest.raises(SpecdecError, match=next(iter(options))):
        ModelDrafter(**options)
