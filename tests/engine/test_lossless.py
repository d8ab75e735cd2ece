"""Whatever the drafter does, the tokens are those of plain decoding."""

import numpy as np
import pytest
from scipy import stats
from support.doubles import FunctionDrafter, ScriptedGate, decode, spy_on_passes
from support.tiny import oracle_greedy, oracle_logits, random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec.checks.machine import find_divergence
from specdec.engine import Engine, Request

pytestmark = pytest.mark.slow_on_stock

PROMPT = random_tokens(7)


@pytest.mark.parametrize("width", [1, 4])
def test_rejecting_at_every_position_gives_mlx_lms_tokens(target, llama, width):
    expected = oracle_greedy(llama, PROMPT, 24)
    assert len(set(expected)) > 8
    assert decode(target, PROMPT).tokens == expected
    for wrong_from in range(width + 1):
        result = decode(target, PROMPT, SyntheticDrafter(wrong_from=wrong_from), width)
        assert result.tokens == expected
        assert all(r.accepted == min(wrong_from, r.drafted) for r in result.rounds)


@pytest.mark.parametrize("weights", ["bf16", "q8", "q4"])
@pytest.mark.parametrize("temperature", [0.0, 0.9])
def test_native_kernels_are_exact_in_every_format(llama, relative, native, weights, temperature):
    target = specdec.load_target(llama, weights=weights, kernels=native.name)
    options = {"max_tokens": 150, "temperature": temperature}
    expected = decode(target, PROMPT, **options).tokens
    for drafter in (ModelDrafter(relative), NgramDrafter(1), SyntheticDrafter(0.9)):
        result = decode(target, PROMPT, drafter, gate=ScriptedGate([3, 0, 12, 1, 7]), **options)
        assert result.tokens == expected
        assert 0 < sum(r.accepted for r in result.rounds) < sum(r.drafted for r in result.rounds)


def test_on_stock_kernels_only_a_near_tie_may_flip(llama, relative):
    target = specdec.load_target(llama, weights="bf16", kernels="stock")
    plain = decode(target, PROMPT, max_tokens=100)
    tokens, cache = PROMPT + plain.tokens, target.new_cache()
    steps = [target.forward([specdec.Rows(cache, [token])])[0].logits.tolist() for token in tokens]
    noise = np.abs(np.vstack(steps) - np.array(target.logits(tokens))).max()

    drafted = decode(target, PROMPT, ModelDrafter(relative), max_tokens=100)
    if fork := find_divergence(target, plain, drafted):
        assert abs(fork["logit_gap"]) <= 2 * noise
    else:
        assert drafted.tokens == plain.tokens


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 17])
def test_both_arms_split_the_prefill_alike(target, monkeypatch, length):
    passes, request = spy_on_passes(monkeypatch, target), Request(random_tokens(length), 1)
    chunks = [[min(8, length - start)] for start in range(0, length, 8)]
    for drafter in (None, NgramDrafter()):
        passes.clear()
        Engine(target, drafter, specdec.FixedGate(3), prefill_chunk=8).generate([request])
        assert passes == chunks


def test_random_drafts_with_impossible_ids_do_no_harm(target):
    rng = np.random.default_rng(0)
    drafter = FunctionDrafter(lambda _, width: rng.integers(-5, 80, rng.integers(0, 2 * width)))
    assert decode(target, PROMPT, drafter).tokens == decode(target, PROMPT).tokens


def test_sampled_pairs_follow_the_targets_distribution(tmp_path, path):
    folder, count = write_checkpoint(tmp_path, vocab_size=4), 1200 if path != "stock" else 500
    target = specdec.load_target(folder, weights="f32", kernels=path)

    def probs(tokens):
        p = np.exp(oracle_logits(folder, tokens)[-1].astype(np.float64) / 2)
        return p / p.sum()

    # The second token is the first that a round verifies, so this is of the 2nd and 3rd.
    joint = sum(
        first * probs([1, a])[:, None] * np.array([probs([1, a, b]) for b in range(4)])
        for a, first in enumerate(probs([1]))
    )
    drafter, seen = FunctionDrafter(lambda _, width: [2] * width), np.zeros((4, 4))
    for seed in range(count):
        _, b, c = decode(target, [1], drafter, max_tokens=3, temperature=2.0, seed=seed).tokens
        seen[b, c] += 1
    assert stats.chisquare(seen.ravel(), count * joint.ravel()).pvalue > 1e-3
