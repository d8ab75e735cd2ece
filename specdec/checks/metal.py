"""Compares our Metal kernels with the stock path. It exits with a message if they differ."""

import sys
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from specdec.kernels import AttentionSpec, Kernels, Matrix, Rope, Span
from specdec.kernels.metal import MetalKernels
from specdec.kernels.stock import StockKernels
from specdec.weights.formats.bun import from_stored
from specdec.weights.formats.palette import PaletteMatrix
from specdec.weights.formats.trellis import TrellisMatrix

TOLERANCE = {mx.float32: 5e-3, mx.bfloat16: 3e-2}  # relative to the largest; M5 has TF32
TREE = [-1, 0, 0, 1, 2, 2, 5]


def faults(dtype: mx.Dtype) -> Iterator[str]:
    random = np.random.default_rng(0)
    for matrix in _coded_matrices(random, dtype):
        x = mx.array(random.normal(size=(11, matrix.inputs)), dtype)
        ours, stock = (kernels.projection([matrix]) for kernels in (MetalKernels(), StockKernels()))
        yield from _compare(f"the {matrix.mode} product", ours(x), stock(x), ours(x[9:10]), 9)
    spec = AttentionSpec(4, 2, 48, 0.15, Rope((1.0, 0.1)))
    x = mx.array(random.normal(size=(21 + len(TREE), 8 * 48)), dtype)
    for variant in (spec, replace(spec, window=13)):
        tree, expected = (_attend(k, variant, x, TREE) for k in (MetalKernels(), StockKernels()))
        path = mx.concatenate([x[:22], x[mx.array([23, 26, 27])]])  # to the tree's last node
        yield from _compare(
            "attention", tree, expected, _attend(MetalKernels(), variant, path, [-1]), 6
        )


def _coded_matrices(random: np.random.Generator, dtype: mx.Dtype) -> Iterator[Matrix]:
    """Any bits are valid codes."""
    scales = mx.array(random.uniform(1e-3, 2e-3, (10, 1)), dtype)
    for kind, bits in [
        (PaletteMatrix, 4),
        (PaletteMatrix, 6),
        *((TrellisMatrix, b) for b in (2, 3, 4)),
    ]:
        codes = mx.array(random.integers(0, 2**32, (10, 18 * bits), np.uint32))  # 576 inputs
        if kind is TrellisMatrix:
            yield kind(codes, scales, bits=bits, mode="trellis")
        else:
            table = mx.array(random.integers(-1023, 1024, (3, 2**bits), np.int16))
            yield kind(codes, scales, bits=bits, group_size=4, mode="palette", table=table)
    words = mx.array(random.integers(0, 2**32, (64, 48), np.uint32))  # two circles of 3 bits
    for axis in (0, 1):
        yield from_stored(words, mx.array(random.uniform(0.1, 0.2, 64), dtype), 3, axis)


def _attend(kernels: Kernels, spec: AttentionSpec, x: mx.array, parents: list[int]) -> mx.array:
    """The last rows are a tree of those parents, and the rest are committed before it."""
    attention, before = kernels.attention(spec), len(x) - len(parents)
    caches = [attention.new_cache()]
    attention(x[:before], kernels.layout([Span.chain(0, before)]), caches)
    return attention(x[before:], kernels.layout([Span(before, parents, len(parents))]), caches)


def _compare(
    name: str, ours: mx.array, stock: mx.array, alone: mx.array, row: int
) -> Iterator[str]:
    error = mx.abs(ours - stock).astype(mx.float32).max() / mx.abs(stock).max()
    if not error <= TOLERANCE[ours.dtype]:
        yield f"{name} is {float(error):.2g} away from stock MLX's"
    elif not mx.array_equal(alone[0], ours[row]):
        yield f"{name} gives a row other bits when it is alone"


if __name__ == "__main__":
    sys.exit(next((fault for dtype in TOLERANCE for fault in faults(dtype)), None))
