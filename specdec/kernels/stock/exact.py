"""Stock MLX, made to give a row the same bits whatever shares its pass.

A product is padded or cut to row counts that are known to agree. All else that could depend on the
count goes a row at a time, and so makes the very calls of a plain step.
"""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from specdec.kernels.interface import Attention, AttentionSpec, DeltaSpec, Experts, Filters, Matrix
from specdec.kernels.stock.attention import StockAttention, StockCache
from specdec.kernels.stock.delta_net import DeltaState, StockDeltaNet
from specdec.kernels.stock.kernels import StockKernels
from specdec.kernels.stock.layout import StockSpan
from specdec.kernels.stock.linear import StockLinear
from specdec.kernels.stock.row_counts import alike_counts


@dataclass
class Padding:
    """A switch that all of a model's layers share. When it is off, they run as on stock MLX."""

    is_on: bool = True


class PaddedLinear(StockLinear):
    def __init__(self, matrix: Matrix, padding: Padding) -> None:
        super().__init__(matrix)
        self._padding, self._counts = padding, dict[mx.Dtype, list[int]]()

    def product(self, x: mx.array) -> mx.array:
        if not self._padding.is_on:
            return super().product(x)
        if x.dtype not in self._counts:
            self._counts[x.dtype] = alike_counts(self.matrix, x.dtype)
        counts, pieces = self._counts[x.dtype], []
        for first in range(0, len(x), counts[-1]):
            piece = x[first : first + counts[-1]]
            spare = counts[bisect.bisect_left(counts, len(piece))] - len(piece)
            padded = mx.pad(piece, [(0, spare), (0, 0)]) if spare else piece
            pieces.append(super().product(padded)[: len(piece)])
        return pieces[0] if len(pieces) == 1 else mx.concatenate(pieces)


class AttentionByRow(StockAttention):
    def __init__(self, spec: AttentionSpec, padding: Padding) -> None:
        super().__init__(spec)
        self._rows_apart = padding

    def _read(self, queries: mx.array, span: StockSpan, cache: StockCache) -> mx.array:
        spec = self._spec
        # Only a drafter has blocks or trees here, and its rounding cannot change the output.
        if spec.bidirectional or not (span.is_chain and self._rows_apart.is_on):
            return super()._read(queries, span, cache)
        rows = []
        for row, end in enumerate(range(span.first + 1, span.end + 1)):
            held = cache.read(max(0, end - spec.window) if spec.window else 0, end)
            rows.append(self._mix(queries[:, :, row : row + 1], held, None))
        return mx.concatenate(rows, axis=2)


class DeltaNetByRow(StockDeltaNet):
    def __init__(self, spec: DeltaSpec, padding: Padding) -> None:
        super().__init__(spec)
        self._padding = padding

    def recur_tree(self, x: mx.array, span: StockSpan, state: DeltaState) -> mx.array:
        if not self._padding.is_on:
            return super().recur_tree(x, span, state)
        rows, states = [], {-1: state}
        for row, parent in enumerate(span.parents):
            out, states[row] = self.recur(x[None, row : row + 1], states[parent])
            rows.append(out)
        return mx.concatenate(rows[-span.rows :])

    def recur(self, x: mx.array, state: DeltaState) -> tuple[mx.array, DeltaState]:
        rows = []
        for piece in mx.split(x, x.shape[1] if self._padding.is_on else 1, axis=1):
            out, state = super().recur(piece, state)
            rows.append(out)
        return mx.concatenate(rows), state


class ExactKernels(StockKernels):
    name = "stock+exact"
    exact = True
    takes_trees = False  # a tree's ancestors sit in other slots, which changes the order of sums

    def __init__(self) -> None:
        self.padding = Padding()

    @contextmanager
    def unpadded(self) -> Iterator[None]:
        """In the block, the same weights run as on plain stock kernels."""
        was_on, self.padding.is_on = self.padding.is_on, False
        try:
            yield
        finally:
            self.padding.is_on = was_on

    def _linear(self, matrix: Matrix) -> StockLinear:
        return PaddedLinear(matrix, self.padding)

    def attention(self, spec: AttentionSpec) -> Attention:
        return cast(Attention, AttentionByRow(spec, self.padding))

    def delta_net(self, spec: DeltaSpec) -> Attention:
        return cast(Attention, DeltaNetByRow(spec, self.padding))

    def experts(self, stacked: Matrix) -> Experts:
        run = super().experts(stacked)

        def by_row(x: mx.array, indices: mx.array, is_sorted: bool = False) -> mx.array:
            if not self.padding.is_on:
                return run(x, indices, is_sorted)
            return _by_row(lambda rows: run(x[rows], indices[rows]), len(x))

        return by_row

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        """MLX sums one row in another order than several, which could move the edge of top-p."""
        sample = super().sample
        if filters.top_p == 1:
            return sample(logits, keys, filters)
        return _by_row(lambda rows: sample(logits[rows], keys[rows], filters), len(logits))


def _by_row(function: Callable[[slice], mx.array], count: int) -> mx.array:
    return mx.concatenate([function(slice(row, row + 1)) for row in range(count)])
