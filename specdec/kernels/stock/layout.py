"""The rows of a pass, as stock MLX's layers need them."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import mlx.core as mx
import numpy as np

from specdec.kernels.interface import Span

C = TypeVar("C")


class StockSpan:
    """A span with its positions and masks, which all the layers of a pass share."""

    def __init__(self, span: Span) -> None:
        self.committed, self.parents, self.rows, self.rope_positions = span
        self.end = self.committed + len(self.parents)
        self.first = self.end - self.rows
        self.is_chain = span.is_chain
        self._masks: dict[tuple[int, bool], mx.array] = {}

    def oldest(self, window: int) -> int:
        return max(0, self.committed - window + 1) if window else 0

    def ancestry(self) -> np.ndarray:
        """(pending, pending): whether the column is the row or one of its ancestors."""
        if self.is_chain:
            return np.tri(len(self.parents), dtype=bool)
        sees = np.eye(len(self.parents), dtype=bool)
        for row, parent in enumerate(self.parents):
            if parent >= 0:
                sees[row] |= sees[parent]
        return sees

    def positions(self) -> np.ndarray:
        """(pending,): each pending row's position in its sequence."""
        return self.committed + self.ancestry().sum(axis=1) - 1

    @cached_property
    def paths(self) -> tuple[mx.array, mx.array]:
        """For each row of the pass, the pending rows from its first ancestor to itself, padded
        to one length, and how many they are."""
        sees = self.ancestry()[-self.rows :]
        return _paths(sees), mx.array(sees.sum(axis=1), mx.int32)

    @cached_property
    def branches(self) -> tuple[mx.array, mx.array]:
        """The padded paths to the pass's leaves, and each row's place in them, once flattened."""
        rows = np.arange(len(self.parents))[-self.rows :]
        sees = self.ancestry()[np.setdiff1d(rows, self.parents)]
        paths, depths = _paths(sees), self.positions()[rows] - self.committed
        return paths, mx.array(sees[:, rows].argmax(axis=0) * paths.shape[1] + depths, mx.int32)

    def mask(self, window: int, bidirectional: bool) -> mx.array | str | None:
        """`sees`, or the short form that MLX has for it."""
        if self.is_chain and (not window or self.end - self.oldest(window) <= window):
            return "causal" if self.rows > 1 and not bidirectional else None
        return self.sees(window, bidirectional)

    def sees(self, window: int, bidirectional: bool) -> mx.array:
        """The attention mask of this pass's rows, over the slots from `oldest(window)` on."""
        if bidirectional and not self.is_chain:
            raise ValueError("a block must be a chain")
        oldest, kind = self.oldest(window), (window, bidirectional)
        if kind not in self._masks:
            past = np.arange(oldest, self.committed)
            pending = self.ancestry() | bidirectional
            sees = np.pad(pending, ((0, 0), (len(past), 0)), constant_values=True)
            if window:
                positions = self.positions()
                sees &= positions[:, None] - np.concatenate([past, positions]) < window
            self._masks[kind] = mx.array(sees[-self.rows :])
        return self._masks[kind]


def _paths(sees: np.ndarray) -> mx.array:
    """Each row's ancestors in rising order, and then other rows as padding."""
    return mx.array(np.argsort(~sees, axis=1, kind="stable")[:, : sees.sum(axis=1).max()], mx.int32)


def by_sequence(
    function: Callable[[mx.array, StockSpan, C], mx.array],
    x: mx.array,
    layout: list[StockSpan],
    caches: list[C],
) -> mx.array:
    """Applies `function` to each sequence's rows, and packs the results again."""
    if len(layout) == 1:
        return function(x, layout[0], caches[0])
    pieces = mx.split(x, np.cumsum([span.rows for span in layout[:-1]]).tolist())
    return mx.concatenate(list(map(function, pieces, layout, caches)))
