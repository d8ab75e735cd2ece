"""Sampling options and logits processors."""

import mlx.core as mx
import numpy as np
import pytest
from support.doubles import decode
from support.tiny import oracle_logits, random_tokens

import specdec
from drafters import ModelDrafter, NgramDrafter, SyntheticDrafter

pytestmark = pytest.mark.slow_on_stock

PROMPT = random_tokens(7)


def favour_even(tokens, logits):
    return logits + 50 * (mx.arange(64) % 2 == 0)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 5.0},
        {"top_k": 2},
        {"top_p": 0.2},
        {"min_p": 0.7},
        {"repetition_penalty": 9.0},
        {"seed": 1},
        {"logits_processors": [favour_even]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_changes_the_output_and_stays_lossless(target, relative, option):
    options = {"temperature": 1.0, **option}
    expected = decode(target, PROMPT, **options).tokens
    assert expected != decode(target, PROMPT, temperature=1.0).tokens
    for drafter in (SyntheticDrafter(0.7), ModelDrafter(relative)):
        assert decode(target, PROMPT, drafter, **options).tokens == expected


def test_the_repetition_penalty_follows_its_definition(target, llama):
    tokens = list(PROMPT)
    for _ in range(16):
        logits, seen = oracle_logits(llama, tokens)[-1], list(set(tokens))
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * 1.7, logits[seen] / 1.7)
        tokens.append(int(logits.argmax()))
    result = decode(target, PROMPT, SyntheticDrafter(0.9), max_tokens=16, repetition_penalty=1.7)
    assert PROMPT + result.tokens == tokens


def test_processors_see_exactly_the_history_of_each_emitted_token(target, relative):
    histories = []

    def record(tokens, logits):
        histories.append(tokens.tolist())
        return logits

    result = decode(target, PROMPT, ModelDrafter(relative), logits_processors=[record])
    assert any(0 < r.accepted < r.drafted for r in result.rounds)
    assert histories == [PROMPT + result.tokens[:i] for i in range(24)]


def test_prompts_with_one_seed_get_independent_noise(target):
    first, second = (decode(target, prompt, temperature=1e5).tokens for prompt in ([1], [2]))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 6


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": 0},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"max_tokens": -1},
        {"seed": None},
        {"stop": [""]},
        {"stop": 5},
        {"end_tokens": 2},
        {"end_tokens": ["</s>"]},
        {"end_tokens": [64]},
        {"logits_processors": [3]},
        {"n": 0},
        {"logprobs": -1},
        {"accept": "lenient"},
    ],
    ids=str,
)
def test_bad_options_raise_before_any_decoding(target, option):
    with pytest.raises(specdec.SpecdecError, match=next(iter(option))):
        specdec.stream(target, PROMPT, **option)


def test_unknown_options_raise(target):
    with pytest.raises(TypeError, match="temprature"):
        specdec.generate(target, PROMPT, temprature=1.0)


@pytest.mark.parametrize("tree", [(10**9, 4), (8, 10**9), (8, 0)])
def test_a_gates_tree_past_the_limits_is_refused(target, tree):
    class Huge(specdec.FixedGate):
        def tree(self, state):
            return tree

    with pytest.raises(specdec.SpecdecError, match="up to 255 nodes"):
        specdec.generate(target, [1, 2], drafter=NgramDrafter(), gate=Huge(), end_tokens=[])


def test_a_pass_past_the_limit_is_refused(target):
    with pytest.raises(specdec.SpecdecError, match="32,768 pending rows"):
        target.forward([specdec.Rows(target.new_cache(), range(10**12))])
