from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from support.doubles import spy_on_passes
from support.tiny import oracle_logits, random_tokens, write_checkpoint

from specdec import Rows, SpecdecError, load_target

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "odd sizes": {"hidden_size": 52, "intermediate_size": 77, "head_dim": 18, "vocab_size": 67},
    "mistral": {"model_type": "mistral", "num_key_value_heads": 1},
    "traditional rope": {"rope_traditional": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE},
    "yarn": {
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    },
    "dynamic rope": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "sliding": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_mlx_lm(tmp_path, path, variant):
    folder, tokens = write_checkpoint(tmp_path, **VARIANTS[variant]), random_tokens(270)
    logits = load_target(folder, weights="f32", kernels=path).logits(tokens)
    np.testing.assert_allclose(logits, oracle_logits(folder, tokens), atol=2e-3)


def test_logits_of_the_last_rows_only(target):
    tokens = random_tokens(260)
    np.testing.assert_allclose(target.logits(tokens, 6), target.logits(tokens)[-6:], atol=1e-5)


@pytest.mark.parametrize(("count", "scored"), [(0, 0), (1, 1), (256, 0), (257, 2), (520, 300)])
def test_prefill_gives_what_one_pass_does(target, monkeypatch, count, scored):
    tokens, taps, cache = random_tokens(count + 4), [0, "final"], target.new_cache()
    (whole,) = target.forward([Rows(target.new_cache(), tokens)], taps)
    target.prefill(cache, mx.array(tokens[:3]))
    passes = spy_on_passes(monkeypatch, target)
    output = target.prefill(cache, tokens[3:-1], taps, scored)
    assert passes == [[min(256, left)] for left in range(count, 0, -256)]
    assert (cache.length, cache.pending) == (count + 3, 0)

    same = partial(np.testing.assert_allclose, atol=0 if target.exact else 1e-4, rtol=0)
    same(output.logits, whole.logits[count + 3 - scored : -1])
    for tap in taps:
        same(output.taps[tap], whole.taps[tap][3:-1])
    same(target.prefill(cache, tokens[-1:], logits=1).logits, whole.logits[-1:])


def test_a_bad_prefill_raises_and_changes_nothing(target):
    cache = target.new_cache()
    for arguments in ([[1] * 300 + [64]], [[1], [2]], [[], [2]], [[1], (), 2], [[1], (), -1]):
        with pytest.raises(ValueError):
            target.prefill(cache, *arguments)
    target.forward([Rows(cache, [1])])
    with pytest.raises(ValueError, match="pending rows"):
        target.prefill(cache, [2])
    assert (cache.length, cache.pending) == (0, 1)


def test_taps_are_the_residual_stream(target, llama):
    tokens, body = random_tokens(9), load_model(llama)[0].model
    expected = {-1: body.embed_tokens(mx.array([tokens]))}
    for i, layer in enumerate(body.layers):
        expected[i] = layer(expected[i - 1], "causal")
    expected["final"] = body.norm(expected[1])

    (output,) = target.forward([Rows(target.new_cache(), tokens, logits=1)], list(expected))
    assert output.logits.shape == (1, 64)
    for tap, state in expected.items():
        np.testing.assert_allclose(output.taps[tap], state[0], atol=1e-4)
    with pytest.raises(SpecdecError, match="no tap 2"):
        target.forward([Rows(target.new_cache(), tokens)], [2])


@pytest.mark.parametrize("kept", range(6))
def test_rollback_leaves_only_the_kept_rows(target, kept):
    prompt, draft, after = random_tokens(126), random_tokens(5, 1), random_tokens(4, 2)
    cache = target.new_cache()
    for tokens, keep in [(prompt, None), (draft, kept)]:  # chained, with no evaluation
        target.forward([Rows(cache, tokens)])
        cache.commit(keep)
    assert cache.length == 126 + kept
    (output,) = target.forward([Rows(cache, after)])
    expected = target.logits(prompt + draft[:kept] + after, last=4)
    np.testing.assert_allclose(output.logits, expected, atol=0 if target.kernels.exact else 1e-4)


@pytest.mark.parametrize("weights", ["f32", "bf16", "q8", "q4"])
def test_packed_rows_are_bit_identical_to_single_steps(llama, native, weights):
    target = load_target(llama, weights=weights, kernels=native.name)
    chain, branch = random_tokens(40), random_tokens(2, seed=1)

    def stepwise(tokens):
        cache = target.new_cache()
        return np.vstack([target.forward([Rows(cache, [token])])[0].logits for token in tokens])

    tree = Rows(target.new_cache(), chain[:3] + branch, parents=[-1, 0, 1, 0, 3])
    first, second = target.forward([Rows(target.new_cache(), chain), tree])
    np.testing.assert_array_equal(first.logits, stepwise(chain))
    np.testing.assert_array_equal(second.logits[:3], stepwise(chain[:3]))
    np.testing.assert_array_equal(second.logits[3:], stepwise(chain[:1] + branch)[1:])


def test_an_impossible_commit_raises_and_changes_nothing(target):
    cache = target.new_cache()
    target.forward([Rows(cache, [1, 2, 3], parents=[-1, 0, 0])])
    for keep in (4, -1, [1], [0, 1, 2], None):
        with pytest.raises(ValueError, match=r"path|rolled back"):
            cache.commit(keep)
    cache.commit([0, 2])
    assert (cache.length, cache.pending) == (2, 0)


def test_bad_rows_raise_and_change_nothing(target):
    cache = target.new_cache()
    for batch in (
        [Rows(cache, [])],
        [Rows(cache, [64])],
        [Rows(cache, [-1])],
        [Rows(cache, [1], logits=2)],
        [Rows(cache, [1, 2], parents=[-1, 1])],
        [Rows(cache, [1]), Rows(cache, [2])],
    ):
        with pytest.raises(ValueError):
            target.forward(batch)
    assert (cache.length, cache.pending) == (0, 0)
