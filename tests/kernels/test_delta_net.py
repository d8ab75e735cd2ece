from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import expit

from specdec.kernels import DeltaSpec, Span, select_kernels
from specdec.target import Cache

SIZES = [(1, 1, 1, 1, 1), (2, 4, 12, 7, 4), (1, 3, 33, 70, 2), (2, 2, 128, 128, 4)]


def make(kernels, key_heads, value_heads, key_dim, value_dim, taps):
    """A layer, and 30 rows for it."""
    rng = np.random.default_rng(0)

    def normal(*shape, mean=0.0):
        return mx.array(rng.normal(mean, 1, shape), mx.float32)

    channels = 2 * key_heads * key_dim + value_heads * value_dim
    spec = DeltaSpec(
        *(key_heads, value_heads, key_dim, value_dim),
        convolution=normal(channels, taps, 1),
        a_log=normal(value_heads, mean=-2),
        dt_bias=normal(value_heads),
        norm=kernels.norm(normal(value_dim), 1e-3),
    )
    return spec, normal(30, channels + value_heads * (value_dim + 2))


def reference(spec, x):
    x, weights = np.array(x, np.float64), np.array(spec.convolution)[..., 0]
    (channels, taps), heads = weights.shape, spec.value_heads
    padded = np.vstack([np.zeros((taps - 1, channels)), x[:, :channels]])
    state, rows = np.zeros((heads, spec.value_dim, spec.key_dim)), []
    for t, row in enumerate(x):
        mixed = (padded[t : t + taps] * weights.T).sum(axis=0)
        q, k, v = np.split(mixed * expit(mixed), np.array([1, 2]) * spec.key_heads * spec.key_dim)
        q, k = (
            p.reshape(spec.key_heads, -1).repeat(heads // spec.key_heads, axis=0) for p in (q, k)
        )
        q, k = (p / np.sqrt((p**2).sum(axis=1, keepdims=True) + 1e-6) for p in (q, k))
        gates, b, a = np.split(row[channels:], [-2 * heads, -heads])
        step = np.logaddexp(0, a + np.array(spec.dt_bias))
        state *= np.exp(-np.exp(np.array(spec.a_log)) * step)[:, None, None]
        error = v.reshape(heads, -1) - np.einsum("hvk,hk->hv", state, k)
        state += np.einsum("h,hv,hk->hvk", expit(b), error, k)
        y = np.einsum("hvk,hk->hv", state, q) / np.sqrt(spec.key_dim)
        y *= np.array(spec.norm.gain) / np.sqrt((y**2).mean(axis=1, keepdims=True) + spec.norm.eps)
        rows.append(y.ravel() * gates * expit(gates))
    return np.array(rows)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matches_numpy_through_rejections_that_are_never_evaluated(kernels, sizes):
    spec, x = make(kernels, *sizes)
    layer = kernels.delta_net(spec)
    cache, outs = Cache([layer.new_cache()]), []
    for kept, rejected in [(7, 0), (1, 0), (0, 3), (2, 5), (1, 1), (19, 2)]:
        rows = mx.concatenate([x[cache.length : cache.length + kept], -x[:rejected]])
        outs.append(pend(kernels, layer, cache, rows)[:kept])
        cache.commit(kept)
    mx.eval(outs[-1])  # the last alone must pull in all the others, in order
    np.testing.assert_allclose(mx.concatenate(outs), reference(spec, x), atol=2e-4)


def pend(kernels, layer, cache, x, parents=None):
    span = cache.span(len(x), parents)
    out = layer(x, kernels.layout([span]), cache.layers)
    cache.extend(span)
    return out


def path_to(row, parents):
    return [] if row < 0 else [*path_to(parents[row], parents), row]


def check_trees(kernels, sizes, seed):
    """Random trees come in up to three passes, and a random path of each is kept."""
    (spec, x), rng = make(kernels, *sizes), np.random.default_rng(seed)
    layer = kernels.delta_net(spec)
    cache, chains = Cache([layer.new_cache()]), Cache([layer.new_cache()])
    for reach in (3, 1, 12, 2):  # how far back a parent may be
        rows = x[mx.array(rng.permutation(30)[:10])]
        parents = [int(rng.integers(max(-1, i - reach), i)) for i in range(10)]
        cuts = pairwise(sorted({0, 10, *rng.integers(0, 10, seed % 3).tolist()}))
        tree = mx.concatenate(
            [pend(kernels, layer, cache, rows[a:b], parents[a:b]) for a, b in cuts]
        )
        for leaf in set(range(10)) - set(parents):
            path = mx.array(path_to(leaf, parents))
            np.testing.assert_array_equal(tree[path], pend(kernels, layer, chains, rows[path]))
            chains.rollback()
        path = path_to(int(rng.integers(0, 10)) if reach < 12 else 9, parents)
        cache.commit(path)
        pend(kernels, layer, chains, rows[mx.array(path)])
        chains.commit()


@pytest.mark.parametrize("seed", range(6))
def test_a_trees_rows_have_the_bits_of_chains(kernels, seed):
    check_trees(kernels, SIZES[seed % (4 if kernels.native else 3)], seed)


@pytest.mark.stock
def test_so_do_they_in_the_exact_mode():
    check_trees(select_kernels("stock", exact=True), SIZES[1], seed=2)


def test_a_wide_tree_beside_a_chain(native):
    """A full binary tree needs the most states at once."""
    spec, x = make(native, *SIZES[2])
    layer, parents = native.delta_net(spec), [i // 2 - 1 for i in range(30)]
    layout = native.layout([Span.chain(0, 3), Span(0, parents, 30)])
    out = layer(mx.concatenate([x[:3], x]), layout, [layer.new_cache(), layer.new_cache()])
    expected = [reference(spec, x[mx.array(path_to(row, parents))])[-1] for row in range(30)]
    np.testing.assert_allclose(out, [*reference(spec, x[:3]), *expected], atol=2e-4)


def test_misuse_is_refused(native):
    spec, x = make(native, *SIZES[1])
    layer, chain = native.delta_net(spec), native.layout([Span(0, [-1, 0], 2)])
    with pytest.raises(ValueError, match="follow its pending rows"):
        layer(x[:2], native.layout([Span(0, [-1, 0, 1], 2)]), [layer.new_cache()])
    with pytest.raises(ValueError, match="float32 of shape"):
        layer(x[:2, 1:], chain, [layer.new_cache()])
    with pytest.raises(ValueError, match="another layer"):
        layer(x[:2], chain, [native.delta_net(spec).new_cache()])
    with pytest.raises(ValueError, match="pending rows"):
        layer.new_cache().keep(0, [0])
