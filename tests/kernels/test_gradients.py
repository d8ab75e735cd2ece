"""Our training operators, against the same maths as stock MLX differentiates it, and numpy."""

import mlx.core as mx
import numpy as np
import pytest

from specdec.kernels import AttentionSpec, Norm, Rope, Span, select_kernels
from specdec.kernels.gradients import Places, StockGradients, with_gradients

STOCK = StockGradients()


def arrays(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [mx.array(rng.standard_normal(shape, np.float32)) for shape in shapes]


def assert_same_with_gradients(native, function, inputs):
    results = []
    for kernels in (with_gradients(native, byte_products=False), STOCK):

        def apply(*xs, kernels=kernels):
            return function(kernels, *xs)

        outputs, gradients = mx.vjp(apply, inputs, arrays(9, apply(*inputs).shape))
        results.append([*outputs, *gradients])
    for ours, theirs in zip(*results, strict=True):
        assert np.abs(np.array(theirs)).max() > 0
        np.testing.assert_allclose(np.array(ours), np.array(theirs), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("flip", ["", "a", "b", "ab"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (33, 70, 131), (9, 530, 64), (45, 7, 300)])
@pytest.mark.parametrize("byte_products", [False, True])
def test_products_of_odd_sizes(native, flip, sizes, byte_products):
    rows, columns, depth = sizes
    a, b, added = map(np.array, arrays(0, (rows, depth), (columns, depth), (rows, columns)))
    a[::2] *= 1e-6  # each row must keep its own precision
    given = [mx.array(x.T.copy() if name in flip else x) for name, x in [("a", a), ("b", b)]]
    kernels = with_gradients(native, byte_products)
    y = np.array(kernels.product(*given, flip))
    scale = np.linalg.norm(a, axis=1, keepdims=True)
    assert (np.abs(y - a @ b.T) / scale).max() < (0.06 if byte_products else 1e-5)
    np.testing.assert_array_equal(
        np.array(kernels.product(*given, flip, mx.array(added))), y + added
    )


@pytest.mark.parametrize("flip", ["", "a"])
def test_a_nan_reaches_its_own_row_of_a_product(native, flip):
    a, b = map(np.array, arrays(0, (40, 200), (50, 200)))
    a[7, 3] = np.nan
    given = mx.array(a.T.copy() if flip else a)
    y = with_gradients(native).product(given, mx.array(b), flip)
    np.testing.assert_array_equal(np.isnan(np.array(y)), np.isnan(a @ b.T))


def test_products_do_not_depend_on_the_threads(native):
    a, b = arrays(1, (70, 200), (600, 200))
    alone = with_gradients(select_kernels(native.name, threads=1))
    assert mx.array_equal(alone.product(a, b), with_gradients(native).product(a, b))


SLOTS, PICKS = mx.array([0, 1, 2, 3, 0, 0, 1]), mx.array([2, 0, 0, 1, 2])
COS, SIN = arrays(5, (6, 3), (6, 3))
PROBS = mx.softmax(arrays(6, (3, 37))[0], axis=1)
OPERATORS = {
    "linear": (lambda k, x, w, r: k.linear(x, w, r), [(7, 19), (35, 19), (7, 35)]),
    "norm": (lambda k, x, gain: k.rms_norm(x, Norm(gain, 1e-2)), [(37, 21), (21,)]),
    "gate": (lambda k, g, x: k.gate("silu", g, x), [(5, 21), (5, 21)]),
    "rotate": (lambda k, x: k.rotate(x, COS, SIN, 8), [(6, 24)]),
    "convolve": (lambda k, *xs: k.convolve(*xs, SLOTS), [(7, 20), (3, 20), (7, 12)]),
    "cross entropy": (lambda k, x: k.cross_entropy(x, PROBS, PICKS), [(5, 37)]),
    "overlap": (lambda k, x: k.overlap(x, PROBS, PICKS), [(5, 37)]),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_and_their_gradients(native, name):
    function, shapes = OPERATORS[name]
    assert_same_with_gradients(native, function, arrays(0, *shapes))


LENGTHS, FORKS = (45, 9), [(0, 3), (0, 4), (0, 40), (1, 1), (1, 9)]  # (sequence, fork)


def attend_to_texts_and_drafts(kernels, spec, text, drafts):
    attention = kernels.attention(spec)
    caches = [attention.new_cache()]
    places = Places(np.repeat([0, 1], LENGTHS), np.concatenate([np.arange(n) for n in LENGTHS]))
    sequence, fork = np.repeat(FORKS, 3, axis=0).T
    own = Places(sequence, fork + np.tile(np.arange(3), len(FORKS)), fork)
    return mx.concatenate([attention(text, places, caches), attention(drafts, own, caches)])


def attention_case(**options):
    gains = [Norm(1 + 0.2 * gain, 1e-5) for gain in arrays(3, (12,), (12,))]
    rope = Rope((1.0, 0.3, 0.1, 0.02))
    spec = AttentionSpec(4, 2, 12, 0.4, rope, 0, False, *gains)
    spec = AttentionSpec(**vars(spec) | options)
    columns = 12 * (12 if spec.gated else 8)
    return spec, arrays(4, (sum(LENGTHS), columns), (3 * len(FORKS), columns))


OPTIONS = [{}, {"window": 5, "gated": True}, {"window": 7, "bidirectional": True}]


@pytest.mark.parametrize("options", OPTIONS)
def test_attention_and_its_gradients(native, options):
    spec, inputs = attention_case(**options)
    assert_same_with_gradients(
        native, lambda k, *xs: attend_to_texts_and_drafts(k, spec, *xs), inputs
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_each_draft_sees_what_it_would_in_decoding(kernels, options):
    spec, (text, drafts) = attention_case(**options)
    found = attend_to_texts_and_drafts(with_gradients(kernels), spec, text, drafts)[len(text) :]
    attend = kernels.attention(spec)
    write = kernels.attention(AttentionSpec(**vars(spec) | {"writes_only": True}))
    for i, (sequence, fork) in enumerate(FORKS):
        cache, first, rows = attend.new_cache(), LENGTHS[0] * sequence, slice(3 * i, 3 * i + 3)
        layout = kernels.layout([Span(0, list(range(-1, fork - 1)), fork)])
        write(text[first : first + fork, -48:], layout, [cache])
        expected = attend(drafts[rows], kernels.layout([Span(fork, [-1, 0, 1], 3)]), [cache])
        np.testing.assert_allclose(np.array(found[rows]), np.array(expected), atol=1e-4)


def test_softmax_and_top_k(kernels):
    (x,) = arrays(0, (3, 301))
    weights = np.exp(2 * np.array(x))
    expected = weights / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(np.array(kernels.softmax(x, 2.0)), expected, rtol=1e-4)
    for k in (1, 16, 301):
        best = np.sort(np.argsort(-weights, axis=1)[:, :k])
        np.testing.assert_array_equal(np.sort(np.array(kernels.top_k(x, k))), best)


@pytest.mark.parametrize("count", [1, 32, 77])
def test_dot_rows(kernels, count):
    x, table = arrays(0, (3, 45), (count, 45))
    found = kernels.dot_rows(x, table)
    np.testing.assert_allclose(found, np.array(x) @ np.array(table).T, atol=1e-4)
    assert not kernels.exact or mx.array_equal(found[1:2], kernels.dot_rows(x[1:2], table))


def test_indices_outside_the_keys_are_refused(native):
    q, k = arrays(0, (1, 8), (2, 8))
    for order, ranges in [([0, 2], [0, 1, 0, 0]), ([1, 1], [0, 1, 0, 0]), ([0, 1], [0, 1, 1, 3])]:
        inputs = native.module.BranchInputs(q, k, k, mx.array(order), mx.array([ranges]), 8, 1.0)
        with pytest.raises(ValueError, match="key"):
            native.module.branch_attention(native.backend, inputs, None)
