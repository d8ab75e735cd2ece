"""A fork and its parent each behave as a fresh cache that was fed the same tokens."""

import mlx.core as mx
import numpy as np
import pytest
from support.architectures import GENERIC, TUNED
from support.tiny import LLAMA, random_tokens, write_checkpoint

from specdec import Rows, load_target

pytestmark = pytest.mark.slow_on_stock

PAGE = 128
# The config, how it is loaded, and whether it forks at any length.
KINDS = {
    "f32": (LLAMA, {}, True),
    "f16": (LLAMA, {"weights": "q8"}, True),
    "8-bit": (LLAMA, {"kv_bits": 8}, True),
    "4-bit": (LLAMA, {"kv_bits": 4}, True),
    "window": (TUNED["sliding llama"], {}, False),
    "4-bit window": (TUNED["sliding llama"] | {"sliding_window": 150}, {"kv_bits": 4}, False),
    "delta net": (TUNED["qwen3_5"], {}, False),
    "shared kv": (TUNED["gemma4"], {}, False),
    "generic kv": (GENERIC["olmo2"], {}, True),
    "generic rotating": (GENERIC["cohere2"], {}, False),
    "generic chunked": (GENERIC["llama4"], {}, False),
    "generic arrays": (GENERIC["lfm2"], {}, False),
    "generic list": (GENERIC["falcon_h1"], {}, False),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory, path):
    config, options, trimmable = KINDS[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("fork"), config)
    return load_target(folder, kernels=path, **{"weights": "f32"} | options), trimmable


def check_holds(target, cache, text):
    assert (cache.length, cache.pending) == (len(text), 0)
    (output,) = target.forward([Rows(cache, [7, 8])])
    cache.rollback()
    # On stock MLX, a last bit can tip a quantised key into the next code.
    atol = 0 if target.exact else 0.1 if target.kv_bits else 2e-3
    np.testing.assert_allclose(output.logits, target.logits([*text, 7, 8], 2), atol=atol, rtol=0)


def speculate(target, cache, rng):
    """Verifies a random draft, evaluates nothing, and returns the tokens of the path it keeps."""
    tokens = rng.integers(1, 64, rng.integers(1, 9)).tolist()
    parents = [
        int(rng.integers(-1, i)) if target.takes_trees else i - 1 for i in range(len(tokens))
    ]
    target.forward([Rows(cache, tokens, parents=parents)])
    path = [int(rng.integers(-1, len(tokens)))]
    while path[0] >= 0:
        path.insert(0, parents[path[0]])
    cache.commit(path[1:])
    return [tokens[row] for row in path[1:]]


@pytest.mark.parametrize(("start", "actions"), [(0, 6), (PAGE - 6, 24)])
def test_random_forks_drafts_and_frees(kind, start, actions):
    (target, trimmable), rng = kind, np.random.default_rng(start)
    live = [(target.new_cache(), random_tokens(start))]
    target.prefill(*live[0])
    for action in ["fork", *rng.choice(["fork", "draft", "free"], actions, p=[0.25, 0.6, 0.15])]:
        cache, text = live[index := rng.integers(len(live))]
        if action == "fork":
            length = max(0, len(text) - int(rng.integers(8))) if trimmable else len(text)
            live.append((cache.fork(length), text[:length]))
        elif action == "draft":
            text += speculate(target, cache, rng)
        elif len(live) > 2:
            del live[index]
    for cache, text in live:
        check_holds(target, cache, text)


def test_a_window_forks_after_it_has_dropped_its_oldest_tokens(tmp_path, path):
    folder = write_checkpoint(tmp_path, TUNED["gemma4"])
    target, text = load_target(folder, kernels=path), random_tokens(2 * PAGE + 20)
    target.prefill(cache := target.new_cache(), text)
    forked, more = cache.fork(), random_tokens(PAGE, seed=1)
    target.prefill(cache, more)
    check_holds(target, forked.fork(), text)
    check_holds(target, cache, text + more)


@pytest.mark.parametrize("length", [0, 1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE])
def test_a_shorter_fork_leaves_its_parent_alone(target, length):
    text, other = random_tokens(2 * PAGE), random_tokens(PAGE + 2, seed=1)
    target.prefill(cache := target.new_cache(), text)
    target.prefill(forked := cache.fork(length), other)
    mx.eval(forked.state)
    check_holds(target, cache, text)
    check_holds(target, forked, text[:length] + other)


def test_a_fork_that_cannot_be_made_raises(kind):
    target, trimmable = kind
    target.prefill(cache := target.new_cache(), [1, 2, 3])
    assert cache.is_trimmable == target.new_cache().is_trimmable == trimmable
    for length in (-1, 4) if trimmable else (-1, 0, 2, 4):
        with pytest.raises(ValueError, match=f"at {length}"):
            cache.fork(length)
    target.forward([Rows(cache, [4])])
    with pytest.raises(ValueError, match="pending rows"):
        cache.fork()
    cache.commit()
    check_holds(target, cache.fork(), [1, 2, 3, 4])


def test_native_forks_share_full_pages_and_free_their_own(llama, native_path):
    target = load_target(llama, kernels=native_path)
    target.prefill(cache := target.new_cache(), random_tokens(7 * PAGE + 1))
    mx.eval(cache.state)
    mx.synchronize()
    before, forked = mx.get_active_memory(), cache.fork()
    assert forked.nbytes == cache.nbytes
    assert mx.get_active_memory() - before == pytest.approx(cache.nbytes / 8, rel=0.1)
    del forked
    assert mx.get_active_memory() <= before
