"""RoPE, the cache and attention on stock MLX."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import quantized_scaled_dot_product_attention

from specdec.kernels.interface import AttentionSpec, Norm, Rope
from specdec.kernels.stock.attention_log import AttentionLog
from specdec.kernels.stock.cudnn import avoids_cudnn, unfused_attention
from specdec.kernels.stock.layout import StockSpan, by_sequence

GROWTH = 256  # spare slots that a cache adds when it grows


class StockCache:
    """Keys and values of shape (1, heads, capacity, dim), holding the slots from `start` on.

    If they are quantised, each is three arrays: codes, scales and biases.
    """

    def __init__(self, spec: AttentionSpec) -> None:
        self.state: list[mx.array] = []
        self.is_trimmable, self.kv_heads = not spec.window, spec.kv_heads
        self.start = 0
        self.view: mx.array | None = None  # (kv_heads, committed) booleans
        self.log: AttentionLog | None = None
        self._spec, self._filled = spec, 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def write(self, new: list[mx.array], oldest: int, first: int, end: int) -> None:
        if not self.state:  # the model's type is known only now
            self.state = [_zeros_like(array, self._filled) for array in new]
        if end - self.start > self.state[0].shape[2]:
            # The slots behind the window are dropped in the same copy, unless a log needs them.
            oldest = max(self.start, oldest - self.log.tokens) if self.log else oldest
            held = slice(oldest - self.start, first - self.start)
            self.state = [
                mx.concatenate([old[:, :, held], _zeros_like(old, end - first + GROWTH)], axis=2)
                for old in self.state
            ]
            self.start = oldest
        for array, rows in zip(self.state, new, strict=True):
            array[:, :, first - self.start : end - self.start] = rows

    def read(self, oldest: int, end: int) -> list[mx.array]:
        spec = self._spec
        held = [array[:, :, oldest - self.start : end - self.start] for array in self.state]
        if not spec.cache_bits or _reads_codes(spec):
            return held
        expand = partial(mx.dequantize, group_size=_grouping(spec)[0], bits=spec.cache_bits)
        return [expand(*coded)[..., : spec.head_dim] for coded in (held[:3], held[3:])]

    def keep(self, committed: int, path: list[int]) -> None:
        if self.log:
            self.log.keep(path)
        if path and path[-1] != len(path) - 1:
            base = committed - self.start
            for array in self.state:
                array[:, :, base : base + len(path)] = array[:, :, base + mx.array(path)]

    def fill(self, length: int) -> None:
        self._filled = length

    def fork(self, length: int) -> Self:
        """Copies nothing yet: MLX copies a shared buffer at the first write to it."""
        forked = copy.copy(self)
        forked.state = [mx.array(array) for array in self.state]
        forked.view = forked.log = None
        return forked

    def set_view(self, visible: np.ndarray | None) -> None:
        self.view = None if visible is None else mx.array(visible)

    def track_attention(self, chunk: int, tokens: int) -> None:
        self.log = AttentionLog(self._spec, chunk, tokens)

    def attention(self, length: int) -> mx.array:
        assert self.log
        return self.log.mean(self._scores, self.start, length)

    def _scores(self, queries: mx.array, length: int) -> mx.array:
        """From (1, kv_heads, count, dim) to their products with the keys that it still holds."""
        spec, held = self._spec, self.read(self.start, length)
        if not _reads_codes(spec):
            return queries @ held[0].swapaxes(2, 3)
        group, padding = _grouping(spec)
        codes, scales, biases = held[:3]
        return mx.quantized_matmul(
            mx.pad(queries, padding), codes, scales, biases, group_size=group, bits=spec.cache_bits
        )


def _reads_codes(spec: AttentionSpec) -> bool:
    """Whether attention multiplies by a quantised cache as it is. On CUDA, MLX refuses some such
    products and gets others wrong, so there the cache is expanded as it is read."""
    return bool(spec.cache_bits) and not mx.cuda.is_available()


def _grouping(spec: AttentionSpec) -> tuple[int, list[tuple[int, int]]]:
    """A quantised cache's group size, and the padding that makes a head whole groups."""
    group = 64 if spec.head_dim > 32 else 32
    return group, [(0, 0), (0, 0), (0, 0), (0, -spec.head_dim % group)]


def _zeros_like(array: mx.array, slots: int) -> mx.array:
    return mx.zeros((*array.shape[:2], slots, array.shape[3]), array.dtype)


class StockAttention:
    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._group, self._padding = _grouping(spec)
        # MLX takes the inverse of each frequency.
        self._periods = mx.array([1 / f if f else math.inf for f in spec.rope.frequencies])

    def new_cache(self) -> StockCache:
        return StockCache(self._spec)

    def __call__(self, x: mx.array, layout: list[StockSpan], caches: list[StockCache]) -> mx.array:
        return by_sequence(self._attend, x, layout, caches)

    def _attend(self, x: mx.array, span: StockSpan, cache: StockCache) -> mx.array:
        spec, oldest = self._spec, span.oldest(self._spec.window)
        heads = x.reshape(1, span.rows, -1, spec.head_dim).transpose(0, 2, 1, 3)
        first_key = 0 if spec.writes_only else spec.heads * (2 if spec.gated else 1)
        queries = heads[:, : first_key : 2 if spec.gated else 1]
        if not spec.shared:
            keys, values = mx.split(heads[:, first_key:], 2, axis=1)
            if spec.norm_values:
                values = mx.fast.rms_norm(values, None, spec.eps)
            keys = self._prepare(keys, spec.key_norm, span)
            cache.write([*self._stored(keys), *self._stored(values)], oldest, span.first, span.end)
        if spec.writes_only:
            return x[:, :1]
        queries = self._prepare(queries, spec.query_norm, span)
        if cache.view is not None:
            out = self._mix(
                queries, cache.read(oldest, span.end), self._view_mask(span, cache.view)
            )
        else:
            out = self._read(queries, span, cache)
            if cache.log and not spec.shared:
                cache.log.add(len(span.parents) - span.rows, queries)
        if spec.gated:
            out = out * mx.sigmoid(heads[:, 1:first_key:2])
        return out.transpose(0, 2, 1, 3).reshape(span.rows, -1)

    def _read(self, queries: mx.array, span: StockSpan, cache: StockCache) -> mx.array:
        """The attention itself. Queries and the result are (1, heads, rows, dim)."""
        spec = self._spec
        held = cache.read(span.oldest(spec.window), span.end)
        return self._mix(queries, held, span.mask(spec.window, spec.bidirectional))

    def _view_mask(self, span: StockSpan, view: mx.array) -> mx.array:
        """(1, heads, rows, slots). On Metal, a pass of a few rows never reads a masked slot."""
        spec = self._spec
        seen = view[:, span.oldest(spec.window) :]
        seen = mx.pad(seen, [(0, 0), (0, len(span.parents))], constant_values=True)
        if not _reads_codes(spec):  # mlx-lm's quantised attention takes a mask for each KV head
            seen = mx.repeat(seen, spec.heads // spec.kv_heads, axis=0)
        return seen[None, :, None] & span.sees(spec.window, spec.bidirectional)

    def _stored(self, x: mx.array) -> list[mx.array]:
        """MLX quantises whole groups, so an odd head is padded with its own last value."""
        if not self._spec.cache_bits:
            return [x]
        padded = mx.pad(x, self._padding, mode="edge") if self._padding[-1][1] else x
        return list(mx.quantize(padded, self._group, self._spec.cache_bits))

    def _mix(self, queries: mx.array, held: Any, mask: Any) -> mx.array:
        spec = self._spec
        if not _reads_codes(spec):
            keys, values = held
            if avoids_cudnn(queries.shape[2]):
                return unfused_attention(queries, keys, values, spec.scale, mask)
            return mx.fast.scaled_dot_product_attention(
                queries, keys, values, scale=spec.scale, mask=mask
            )
        out = quantized_scaled_dot_product_attention(
            mx.pad(queries, self._padding),
            held[:3],
            held[3:],
            spec.scale,
            mask,
            self._group,
            spec.cache_bits,
        )
        return out[..., : spec.head_dim]

    def _prepare(self, x: mx.array, norm: Norm | None, span: StockSpan) -> mx.array:
        """The norm and RoPE of queries or keys."""
        if norm is not None:
            x = mx.fast.rms_norm(x, norm.gain, norm.eps)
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

        given = span.rope_positions
        if rope.axes and any(len(set(row)) > 1 for row in given):
            return _turn_by_axes(x, rope, given)
        if span.is_chain and (span.rows == 1 or not given):
            return turn(x, given[0][0] if given else span.first)
        # MLX takes one offset for each entry of a batch, so a tree's rows are passed as a batch.
        offsets = [row[0] for row in given] if given else span.positions()[-span.rows :]
        return turn(x.swapaxes(0, 2), mx.array(offsets, mx.int32)).swapaxes(0, 2)


def _turn_by_axes(x: mx.array, rope: Rope, positions: Sequence[Sequence[int]]) -> mx.array:
    """mRoPE on the rows of an image. Its pairs are the two halves."""
    angles = mx.array(list(positions))[:, mx.array(rope.axes)] * mx.array(rope.frequencies)
    cos, sin, pairs = mx.cos(angles), mx.sin(angles), len(rope.axes)
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return mx.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).astype(x.dtype)
