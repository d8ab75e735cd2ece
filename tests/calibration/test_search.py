"""The search for each group's scale and bias."""

import mlx.core as mx
import numpy as np
import pytest

from specdec.weights import Converter
from specdec.weights.search import search_on_stock

SIZE = 64


def sample(seed, rows=21, groups=3):
    """Weights with heavy tails, and each input's share of its group."""
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(0, 2, (groups, SIZE))
    shares = (shares / shares.sum(axis=1, keepdims=True)).astype(np.float32)
    return rng.standard_t(5, (rows, groups * SIZE)).astype(np.float32), shares


def errors(weight, shares, parts, bits):
    """(rows, groups), as MLX decodes the parts."""
    codes, scales, biases = parts
    found = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), SIZE, bits)
    misses = np.array(found - weight).astype(np.float64).reshape(-1, *shares.shape)
    return (shares * misses**2).sum(axis=-1)


def searcher(kernels):
    return kernels.search_affine if kernels.native else search_on_stock


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_it_comes_near_an_exhaustive_search(kernels, bits):
    weight, shares = sample(bits, rows=9)
    groups, top = weight.reshape(-1, *shares.shape), 2**bits - 1
    least, span = groups.min(axis=-1, keepdims=True), np.ptp(groups, axis=-1, keepdims=True)
    best = np.inf
    for low in np.linspace(-0.1, 0.4, 40):
        for high in np.linspace(0.6, 1.1, 40):
            bias, scale = least + low * span, (high - low) * span / top
            rounded = scale * np.round((groups - bias) / scale).clip(0, top) + bias
            best = np.minimum(best, (shares * (rounded - groups) ** 2).sum(axis=-1))
    parts = searcher(kernels)(mx.array(weight), mx.array(shares), bits)
    assert errors(mx.array(weight), shares, parts, bits).mean() < 1.15 * best.mean()


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_kernels_do_as_well_as_stock_mlx_and_beat_rounding(native, dtype, bits):
    weight, shares = sample(0)
    weight = mx.array(weight).astype(dtype)
    ours, stock, plain = (
        errors(weight, shares, parts, bits).mean()
        for parts in (
            native.search_affine(weight, mx.array(shares), bits),
            search_on_stock(weight, mx.array(shares), bits),
            mx.quantize(weight, SIZE, bits),
        )
    )
    assert ours == pytest.approx(stock, rel=0.03)
    assert ours < 0.7 * plain


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
def test_flat_groups_and_an_input_that_outweighs_the_rest(kernels, dtype):
    weight, shares = sample(1, rows=4)
    weight[0], weight[1], weight[2, ::2] = 0, -0.75, 1e-6
    shares[0] = 1e-20
    shares[0, 5] = 1
    weight = mx.array(weight).astype(dtype)
    found = errors(weight, shares, searcher(kernels)(weight, mx.array(shares), 4), 4)
    assert found[:2].max() < 1e-12
    assert found[:, 0].max() < 1e-4
    assert found.max() < 0.1


@pytest.mark.parametrize("name", ["q4-calibrated", "q3-calibrated"])
def test_statistics_lower_the_error_on_such_inputs(name):
    rng = np.random.default_rng(1)
    weight, sizes = mx.array(rng.normal(size=(32, 128))), rng.lognormal(0, 1.5, 128)
    x = rng.normal(size=(500, 128)) * sizes

    def error(importance):
        rounded = Converter(name).base.encode(weight, 1, importance).dense()
        return np.square(x @ np.array(rounded - weight).T).mean()

    assert error(sizes**2) < 0.6 * min(error(None), error(np.ones(128)))
