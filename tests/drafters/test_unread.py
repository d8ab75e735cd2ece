"""A small model copies from the part of a prompt that it skips."""

import mlx.core as mx
import numpy as np
import pytest
from support.doubles import decode
from support.tiny import random_tokens

import specdec
from drafters import ModelDrafter
from drafters.model.unread import Unread
from specdec import DraftContext, FixedGate
from specdec.learned import cut_head

pytestmark = pytest.mark.slow_on_stock


def test_the_correction_is_its_formula_in_the_heads_own_columns(target):
    #       read | skipped                       | read
    text = [7, 30, 5, 6, 7, 40, 9, 7, 12, 7, 40, 3, 5, 6]
    context = DraftContext(text, len(text) - 1, None)
    head = cut_head(target, target, range(20), "f32", 8).for_sequence(context)
    head.catch_up()
    ids, unread = head.ids.tolist(), Unread(text, range(2, 11))
    logits = mx.random.normal((2, len(ids)), key=mx.random.key(0))
    found = np.exp(unread.correct(head, logits, [[7], [1]]) - mx.logsumexp(logits, 1, True))

    expected = np.array(mx.softmax(logits, axis=1))
    for token, length, share in [(40, 3, 2 / 3), (12, 1, 1 / 3)]:
        expected[0, ids.index(token)] *= 2.5 * length**1.5
        expected[0, ids.index(token)] += share * length**2 / 12
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("gate", [FixedGate(3), FixedGate(3, nodes=8, beam=2)])
def test_it_drafts_what_only_the_skipped_part_holds(target, gate):
    prompt = np.random.default_rng(0).permutation(np.arange(1, 64))[:50].tolist()

    def copy(tokens, logits):
        return logits + 1e4 * (mx.arange(logits.shape[1]) == prompt[len(tokens) - 40])

    def rounds(copies):
        drafter = ModelDrafter(target, prompt_tokens=8, copies=copies)
        result = decode(target, prompt, drafter, gate=gate, logits_processors=[copy])
        assert result.tokens == prompt[10:34]
        return len(result.rounds)

    assert rounds(copies=True) < 10 < 18 < rounds(copies=False)


def test_it_conforms(target, relative):
    drafter = ModelDrafter(relative, "f32", 4, draft_vocab=32, copies=True, guesses=2)
    specdec.check_drafter(drafter, target)
    prompt, sampled = random_tokens(80), {"temperature": 1.0, "accept": "ratio"}
    assert any(round.accepted for round in decode(target, prompt, drafter, **sampled).rounds)
