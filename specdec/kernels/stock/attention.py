"""RoPE, the cache and attention on stock MLX."""

import math

import mlx.core as mx
import numpy as np

from specdec.kernels.interface import AttentionSpec, Span

GROWTH = 256  # slots


class StockSpan:
    """A span with its positions and masks, which all the layers of a pass share."""

    def __init__(self, span: Span) -> None:
        self.committed, self.parents, self.rows = span
        self.end = self.committed + len(self.parents)
        self.first = self.end - self.rows
        self.is_chain = self.parents == list(range(-1, len(self.parents) - 1))
        self._masks: dict[int, mx.array] = {}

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
        """Of every pending row."""
        return self.committed + self.ancestry().sum(axis=1) - 1

    def mask(self, window: int) -> mx.array | str | None:
        """For this pass's rows over the slots from `oldest(window)` on."""
        oldest = self.oldest(window)
        if self.is_chain and (not window or self.end - oldest <= window):
            return "causal" if self.rows > 1 else None
        if window not in self._masks:
            past = np.arange(oldest, self.committed)
            sees = np.pad(self.ancestry(), ((0, 0), (len(past), 0)), constant_values=True)
            if window:
                positions = self.positions()
                sees &= positions[:, None] - np.concatenate([past, positions]) < window
            self._masks[window] = mx.array(sees[-self.rows :])
        return self._masks[window]


class StockCache:
    """Keys and values of shape (1, heads, capacity, dim), holding the slots from `_start` on."""

    def __init__(self) -> None:
        self.state: list[mx.array] = []
        self._start = 0
        self._filled = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def write(self, new: list[mx.array], oldest: int, first: int, end: int) -> None:
        if not self.state:  # the model's type is known only now
            self.state = [_zeros_like(array, self._filled) for array in new]
        if end - self._start > self.state[0].shape[2]:
            # Growing is also the moment to drop what the window has left behind.
            held = slice(oldest - self._start, first - self._start)
            self.state = [
                mx.concatenate([old[:, :, held], _zeros_like(old, end - first + GROWTH)], axis=2)
                for old in self.state
            ]
            self._start = oldest
        for array, rows in zip(self.state, new, strict=True):
            array[:, :, first - self._start : end - self._start] = rows

    def read(self, oldest: int, end: int) -> list[mx.array]:
        return [array[:, :, oldest - self._start : end - self._start] for array in self.state]

    def keep(self, committed: int, path: list[int]) -> None:
        if path and path[-1] != len(path) - 1:
            base = committed - self._start
            for array in self.state:
                array[:, :, base : base + len(path)] = array[:, :, base + mx.array(path)]

    def fill(self, length: int) -> None:
        self._filled = length


def _zeros_like(array: mx.array, slots: int) -> mx.array:
    return mx.zeros((*array.shape[:2], slots, array.shape[3]), array.dtype)


class StockAttention:
    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        # MLX takes the inverse of each frequency.
        self._periods = mx.array([1 / f if f else math.inf for f in spec.rope.frequencies])

    def new_cache(self) -> StockCache:
        return StockCache()

    def __call__(self, x: mx.array, layout: list[StockSpan], caches: list[StockCache]) -> mx.array:
        if len(layout) == 1:
            return self._attend(x, layout[0], caches[0])
        pieces = mx.split(x, np.cumsum([span.rows for span in layout[:-1]]).tolist())
        return mx.concatenate(list(map(self._attend, pieces, layout, caches)))

    def _attend(self, x: mx.array, span: StockSpan, cache: StockCache) -> mx.array:
        spec = self._spec
        heads = x.reshape(1, span.rows, -1, spec.head_dim).transpose(0, 2, 1, 3)
        queries, keys, values = mx.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
        oldest = span.oldest(spec.window)
        cache.write([self._rotate(keys, span), values], oldest, span.first, span.end)
        keys, values = cache.read(oldest, span.end)
        out = mx.fast.scaled_dot_product_attention(
            self._rotate(queries, span), keys, values, scale=spec.scale, mask=span.mask(spec.window)
        )
        return out.transpose(0, 2, 1, 3).reshape(span.rows, -1)

    def _rotate(self, x: mx.array, span: StockSpan) -> mx.array:
        rope = self._spec.rope
        dims = 2 * len(rope.frequencies)
        if not dims:
            return x
        if rope.scale != 1:
            x = mx.concatenate([x[..., :dims] * rope.scale, x[..., dims:]], axis=-1)

        def turn(x: mx.array, offset: int | mx.array) -> mx.array:
            return mx.fast.rope(
                x,
                dims,
                traditional=rope.interleaved,
                base=None,
                scale=1.0,
                offset=offset,
                freqs=self._periods,
            )

        if span.is_chain:
            return turn(x, span.first)
        # MLX takes one offset for each entry of a batch, so a tree's rows pose as a batch.
        offsets = mx.array(span.positions()[-span.rows :], mx.int32)
        return turn(x.swapaxes(0, 2), offsets).swapaxes(0, 2)
