"""Finds the scale and bias of each group that leave the least weighted squared error.

It tries grids that clip or overhang each end of the group, and fits a line through the codes of
each by least squares. llama.cpp does the like with an importance matrix.
"""

import itertools
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from specdec.kernels.select import native_encoder
from specdec.weights.format import pack_codes

# As in csrc/isa/isa.h. A cut moves one end of the grid inwards, in steps of the min-max grid.
CUTS = (-0.45, -0.2, 0.05, 0.3, 0.55, 0.8, 1.1, 1.45)
REFITS = 2


class Fit(NamedTuple):
    scale: mx.array  # (outputs, groups, 1), like the others
    bias: mx.array
    error: mx.array


def search_affine(
    weight: mx.array, importance: np.ndarray, size: int, bits: int, threads: int
) -> list[mx.array]:
    """Codes, scales and biases, as from `mx.quantize`. `importance` has a value for each input."""
    groups = importance.reshape(-1, size).astype(np.float64) + 1e-30
    shares = mx.array((groups / groups.sum(axis=1, keepdims=True)).astype(np.float32))
    kernels = native_encoder(threads) if mx.default_device() == mx.cpu else None
    return (kernels.search_affine if kernels else search_on_stock)(weight, shares, bits)


def search_on_stock(weight: mx.array, shares: mx.array, bits: int) -> list[mx.array]:
    """`shares` is (groups, size), and sums to 1 within each group."""
    w, top = weight.astype(mx.float32).reshape(-1, *shares.shape), 2**bits - 1

    def mean(x: mx.array) -> mx.array:
        return (shares * x).sum(axis=-1, keepdims=True)

    def stored(x: mx.array) -> mx.array:
        return x.astype(weight.dtype).astype(mx.float32)

    def codes_of(scale: mx.array, bias: mx.array) -> mx.array:
        return mx.clip(mx.round((w - bias) / mx.maximum(scale, 1e-30)), 0, top)

    def improved(best: Fit, scale: mx.array, bias: mx.array) -> Fit:
        codes = codes_of(scale, bias)
        mean_code = mean(codes)
        spread = codes - mean_code
        variance, covariance = mean(spread * spread), mean(spread * centred)
        sloped = (covariance > 0) & (variance > 1e-12)
        scale = stored(mx.where(sloped, covariance / variance, scale))
        bias = stored(middle - scale * mean_code)
        error = mean(mx.square(scale * codes + bias - w))
        pairs = zip((scale, bias, error), best, strict=True)
        best = Fit(*(mx.where(error < best.error, *pair) for pair in pairs))
        mx.eval(best)
        return best

    middle, low = mean(w), w.min(axis=-1, keepdims=True)
    centred = w - middle
    step = mx.maximum((w.max(axis=-1, keepdims=True) - low) / top, 1e-7)
    best = Fit(step, low, mx.full(low.shape, mx.inf))
    for below, above in itertools.product(CUTS, CUTS):
        best = improved(best, step * (1 - (below + above) / top), low + below * step)
    for _ in range(REFITS):
        best = improved(best, best.scale, best.bias)
    codes = np.asarray(codes_of(best.scale, best.bias).astype(mx.uint8)).reshape(len(w), -1)
    return [pack_codes(codes, bits), *(part[..., 0].astype(weight.dtype) for part in best[:2])]
