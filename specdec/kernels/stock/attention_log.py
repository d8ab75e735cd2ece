"""Where a cache's latest tokens attended, on stock MLX.

MLX's attention returns no weights. So their queries are kept, and meet the keys again on request.
"""

from collections import deque
from collections.abc import Callable

import mlx.core as mx

from specdec.kernels.interface import AttentionSpec

Query = tuple[mx.array, int]  # a pass's (1, heads, rows, dim) queries, and one of its rows


class AttentionLog:
    def __init__(self, spec: AttentionSpec, chunk: int, tokens: int) -> None:
        self._spec, self._chunk, self.tokens = spec, chunk, tokens
        self._pending: dict[int, Query] = {}
        self._latest: deque[Query] = deque(maxlen=tokens)

    def add(self, earlier: int, queries: mx.array) -> None:
        """Notes a pass whose rows follow `earlier` pending ones."""
        self._pending |= {earlier + row: (queries, row) for row in range(queries.shape[2])}

    def keep(self, path: list[int]) -> None:
        self._latest += [self._pending[row] for row in path if row in self._pending]
        self._pending = {}

    def mean(self, score: Callable[[mx.array, int], mx.array], start: int, length: int) -> mx.array:
        """(kv_heads, chunks). `score` multiplies queries by the keys from `start` to `length`."""
        spec, rows = self._spec, len(self._latest)
        if not rows:
            return mx.zeros((spec.kv_heads, -(-length // self._chunk)))
        queries = mx.stack([queries[:, :, row] for queries, row in self._latest], axis=2)
        scores = score(queries.reshape(1, spec.kv_heads, -1, spec.head_dim) * spec.scale, length)
        scores = scores.reshape(spec.kv_heads, -1, rows, length - start).astype(mx.float32)
        ages = mx.arange(length - rows, length)[:, None] - mx.arange(start, length)
        sees = (ages >= 0) & (ages < (spec.window or length))
        weights = mx.softmax(mx.where(sees, scores, -mx.inf), axis=-1).mean(axis=(1, 2))
        weights = mx.pad(weights, [(0, 0), (start, -length % self._chunk)])
        return weights.reshape(spec.kv_heads, -1, self._chunk).sum(axis=-1)
