"""Gated DeltaNet on stock MLX.

On Metal the recurrence is mlx-lm's kernel, which takes a pass's rows in a plain step's order.
Elsewhere mlx-lm would loop over the rows in Python, so it is MLX's own, which has a CUDA kernel.
"""

import copy
from typing import NamedTuple, Self

import mlx.core as mx
from mlx_lm.models.gated_delta import compute_g, gated_delta_update, normalize_qk

from specdec.kernels.interface import DeltaSpec
from specdec.kernels.stock.compiling import compiled_on_gpu
from specdec.kernels.stock.layout import StockSpan, by_sequence


@compiled_on_gpu
def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@compiled_on_gpu
def _gated(gates: mx.array, x: mx.array) -> mx.array:
    wide = gates.astype(mx.float32)
    return (wide * mx.sigmoid(wide) * x).astype(gates.dtype)


class DeltaState(NamedTuple):
    inputs: mx.array | None = None  # (1, taps - 1, channels): what the convolution still sees
    matrix: mx.array | None = None  # (1, value heads, value dim, key dim)


class StockDeltaCache:
    """Holds the committed state, the pending rows' inputs, and the state after as many of those
    rows as came as a chain."""

    is_trimmable = False

    def __init__(self, layer: "StockDeltaNet") -> None:
        self._layer = layer
        self.state = self._committed = DeltaState()
        self._saved: list[mx.array] = []
        self._chained = 0  # the pending rows that `state` has taken in

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state if array is not None)

    def advance(self, x: mx.array, span: StockSpan) -> mx.array:
        earlier = len(span.parents) - span.rows
        if earlier < sum(map(len, self._saved)):  # the rest were padding
            self._saved = [mx.concatenate(self._saved)[:earlier]]
        if earlier < self._chained:
            self.state, self._chained = self._committed, 0
        self._saved.append(x)
        if not span.is_chain or earlier > self._chained:
            return self._layer.recur_tree(mx.concatenate(self._saved), span, self._committed)
        out, self.state = self._layer.recur(x[None], self.state)
        self._chained += span.rows
        return out

    def keep(self, committed: int, path: list[int]) -> None:
        if not path:
            self.state = self._committed
        elif path != list(range(self._chained)):
            rows = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(path)
            kept = mx.concatenate(self._saved)[rows]
            _, self.state = self._layer.recur(kept[None], self._committed)
        self._committed, self._saved, self._chained = self.state, [], 0

    def fill(self, length: int) -> None:
        """Does nothing: a recurrent state has the same size and cost at any length."""

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)  # a state is replaced, never written to
        forked._saved = []
        return forked


class StockDeltaNet:
    def __init__(self, spec: DeltaSpec) -> None:
        mx.eval(spec.convolution, spec.a_log, spec.dt_bias)
        self._spec = spec
        self._channels = len(spec.convolution)
        self._gates = slice(self._channels, self._channels + spec.value_heads * spec.value_dim)

    def new_cache(self) -> StockDeltaCache:
        return StockDeltaCache(self)

    def __call__(
        self, x: mx.array, layout: list[StockSpan], caches: list[StockDeltaCache]
    ) -> mx.array:
        out = by_sequence(lambda rows, span, cache: cache.advance(rows, span), x, layout, caches)
        norm = self._spec.norm
        out = mx.fast.rms_norm(out, norm.gain, norm.eps).reshape(len(x), -1)
        return _gated(x[:, self._gates], out)

    def recur_tree(self, x: mx.array, span: StockSpan, state: DeltaState) -> mx.array:
        """`x` has every pending row. The paths to the leaves go as one batch of chains, so a tree
        takes about as few launches as a chain. Returns what `recur` does, for the pass's rows."""
        paths, places = span.branches
        copies = (s if s is None else mx.broadcast_to(s, (len(paths), *s.shape[1:])) for s in state)
        return self.recur(x[paths], DeltaState(*copies))[0][places]

    def recur(self, x: mx.array, state: DeltaState) -> tuple[mx.array, DeltaState]:
        """Takes (chains, rows, columns). Returns (chains * rows, value heads, value dim), and the
        states after the rows."""
        spec, (chains, rows, _) = self._spec, x.shape
        past = state.inputs
        if past is None:
            past = mx.zeros((chains, spec.convolution.shape[1] - 1, self._channels), x.dtype)
        inputs = mx.concatenate([past, x[..., : self._channels]], axis=1)
        mixed = mx.conv1d(inputs, spec.convolution, groups=self._channels)
        size = spec.key_heads * spec.key_dim
        q, k, v = mx.split(_silu(mixed), [size, 2 * size], axis=-1)
        q, k = (part.reshape(chains, rows, spec.key_heads, -1) for part in (q, k))
        q, k = normalize_qk(q, k, inv_scale=spec.key_dim**-0.5, eps=1e-6)
        v = v.reshape(chains, rows, spec.value_heads, -1)
        b, a = mx.split(x[..., self._gates.stop :], 2, axis=-1)
        if mx.metal.is_available():
            out, matrix = gated_delta_update(q, k, v, a, b, spec.a_log, spec.dt_bias, state.matrix)
        else:
            decay = compute_g(spec.a_log, a, spec.dt_bias)
            out, matrix = mx.fast.gated_delta_update(q, k, v, decay, mx.sigmoid(b), state.matrix)
        return out.flatten(0, 1), DeltaState(mx.contiguous(inputs[:, rows:]), matrix)
