"""k-means palettes that a group of output channels share, as Core ML exports have."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels import Matrix
from specdec.weights.format import (
    BLOCK,
    Format,
    Importance,
    as_scales,
    pack_codes,
    row_slices,
    unpack_codes,
)

LARGEST = 1023  # entries are integers, of float16's 11 bits, so that the kernels' sums are exact
BINS = 2 * LARGEST + 2
CHANNELS = {4: 32, 6: 4}  # by bits: channels that share a table, as in Gemma's and Qwen's exports
ITERATIONS = 20
OUTLIER = 4.0  # standard deviations, from which a weight counts for more
WEIGHTS_AT_ONCE = 1 << 19


class PaletteMatrix(Matrix):
    """weight = scale * table[channel // group_size][code]"""

    @property
    def format(self) -> tuple[object, ...]:
        # The kernel has a table for each four channels, so a ragged part cannot be stacked.
        return (*super().format, id(self) if len(self.weight) % 4 else None)

    def take(self, index: int | slice | mx.array) -> Matrix:
        assert self.table is not None
        if self.weight.ndim > 2:
            return replace(super().take(index), table=self.table[index])
        if not isinstance(index, slice) or index.start % self.group_size:
            return self.for_stock().take(index)  # these rows would leave their tables' groups
        tables = slice(index.start // self.group_size, -(-index.stop // self.group_size))
        return replace(super().take(index), table=self.table[tables])

    def lookup(self, ids: mx.array) -> mx.array:
        assert self.table is not None and self.scales is not None
        weight, scales = self.weight[ids], self.scales[ids]
        table = self.table[ids // self.group_size]
        return replace(self, weight=weight, scales=scales, table=table, group_size=1).dense()

    def for_stock(self) -> Matrix:
        if self.weight.ndim > 2:
            return Matrix(self.dense(), bias=self.bias)
        parts = []
        for rows in row_slices(len(self.weight), self.inputs, self.group_size):
            parts.append(self.take(rows).dense())
            mx.eval(parts[-1])
        return Matrix(mx.concatenate(parts), bias=self.bias)

    def dense(self) -> mx.array:
        assert self.table is not None and self.scales is not None
        codes = unpack_codes(self.weight, self.bits).astype(mx.int32)
        tables = mx.repeat(self.table, self.group_size, axis=-2)[..., : codes.shape[-2], :]
        entries = mx.take_along_axis(tables, codes, axis=-1).astype(mx.float32)
        return (entries * self.scales).astype(self.scales.dtype)


class Palette(Format):
    """`lut4g8` has a table for each 8 channels. `lut4-unscaled` has no scale of a channel's own."""

    names = ("lut6", "lut4")
    pattern = r"lut([46])(?:g(\d{1,6}))?(-unscaled)?"
    mode, matrix, slow = "palette", PaletteMatrix, True

    def __init__(self, name: re.Match[str]) -> None:
        super().__init__(name)
        self.bits, self._scaled = int(name[1]), not name[3]
        self.channels = int(name[2] or CHANNELS[self.bits])
        if self.channels % 4 or not self.channels:
            raise SpecdecError(f"{self.name} needs a multiple of 4 channels, as in lut4g8.")

    def instead(self, path: str, inputs: int) -> str | None:
        return f"q{self.bits}" if inputs % BLOCK else None

    def keep(self, m: Matrix) -> Matrix | None:
        if not super().keep(m) or m.scales is None or m.group_size != self.channels:
            return None
        first_group = m.scales.flatten()[: min(self.channels, m.scales.shape[-2])]
        return m if bool((first_group != first_group[0]).any()) == self._scaled else None

    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        rows, inputs = weight.shape
        size = min(self.channels, rows)
        w = np.array(weight.astype(mx.float32))
        w = np.pad(w, [(0, -rows % size), (0, 0)], "edge").reshape(-1, size, inputs)
        rms = np.sqrt(np.square(w).mean(axis=2, keepdims=True)) if self._scaled else np.float32(1)
        peaks = np.abs(w).max(axis=2, keepdims=True) / np.maximum(rms, 1e-30)
        steps = rms * peaks.max(axis=1, keepdims=True) / LARGEST * np.ones_like(peaks)
        if weight.dtype == mx.float16:  # round up to a subnormal step, so that no entry is clipped
            steps = np.ceil(steps * 2**24) / 2**24
        scales, divisors = as_scales(steps, weight.dtype)

        count = max(1, WEIGHTS_AT_ONCE // (size * inputs))
        shares = [slice(first, first + count) for first in range(0, len(w), count)]
        with ThreadPoolExecutor(threads) as pool:
            found = pool.map(lambda share: _cluster(w[share] / divisors[share], self.bits), shares)
            codes, tables = map(np.concatenate, zip(*found, strict=True))
        return PaletteMatrix(
            pack_codes(codes.reshape(-1, inputs)[:rows], self.bits),
            scales.reshape(-1, 1)[:rows],
            bits=self.bits,
            group_size=self.channels,
            mode=self.mode,
            table=mx.array(tables),
        )


def _cluster(x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Weighted k-means on each group's histogram. Returns codes shaped as x, and the tables."""
    groups, entries = len(x), 2**bits
    starts = np.arange(groups)[:, None] * BINS
    bins = (np.clip(x, -LARGEST, LARGEST) + (LARGEST + 0.5)).astype(np.int32)
    bins = bins.reshape(groups, -1) + starts
    counts = np.bincount(bins.ravel(), minlength=groups * BINS).reshape(groups, BINS)
    # Outliers count for more: plain k-means would clip them, and a model's quality needs them.
    squares = np.square(np.arange(BINS, dtype=float) - LARGEST)
    spreads = np.maximum(counts @ squares / bins.shape[1], 1)[:, None]
    counts = counts * (1 + squares / (OUTLIER**2 * spreads)) ** 2
    below = np.concatenate([[0], counts.cumsum()])  # over all the groups' bins, end to end
    moments = np.concatenate([[0], (counts * np.arange(BINS)).cumsum()])

    # The best levels are spread as the cube root of the density, so they start there.
    coarse = np.cbrt(counts.reshape(groups, -1, 16).sum(axis=2))
    spread = np.concatenate([[0], (coarse / coarse.sum(axis=1, keepdims=True)).cumsum()])
    marks = np.arange(groups)[:, None] + (np.arange(entries) + 0.5) / entries
    levels = np.interp(marks, spread, 16 * np.arange(len(spread))) - starts

    def edges(levels: np.ndarray) -> np.ndarray:
        """(groups, entries + 1): the first bin of each level, then the end."""
        inner = ((levels[:, :-1] + levels[:, 1:]) / 2 + 1).astype(np.int64).clip(0, BINS)
        return np.hstack([starts, inner + starts, starts + BINS])

    for _ in range(ITERATIONS):
        cuts = edges(levels)
        sizes = np.diff(below[cuts])
        means = np.diff(moments[cuts]) / np.maximum(sizes, 1)
        levels = np.sort(np.where(sizes > 0.5, means, levels))
    levels = np.rint(levels).clip(0, 2 * LARGEST)
    codes = np.tile(np.arange(entries, dtype=np.uint8), groups)
    code_of = np.repeat(codes, np.diff(edges(levels)).ravel())
    return code_of[bins].reshape(x.shape), (levels - LARGEST).astype(np.int16)
