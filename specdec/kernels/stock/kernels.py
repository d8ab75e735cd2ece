"""Projections, norms and activations on stock MLX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import mlx.core as mx

from specdec.kernels.interface import (
    Activation,
    Attention,
    AttentionSpec,
    DeltaSpec,
    Filters,
    LayerFunction,
    LayerParts,
    Matrix,
    Norm,
    Projection,
    Span,
    run_in_turn,
)
from specdec.kernels.stock.attention import StockAttention
from specdec.kernels.stock.delta_net import StockDeltaNet
from specdec.kernels.stock.layout import StockSpan
from specdec.kernels.stock.sample import probs, sample
from specdec.kernels.unfused import UnfusedProjection


class StockLinear:
    def __init__(self, matrix: Matrix) -> None:
        mx.eval(matrix.arrays)
        self._matrix = matrix
        self.nbytes = sum(array.nbytes for array in matrix.arrays)

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        m = self._matrix
        if m.scales is None:
            y = x @ m.weight.T
        else:
            y = mx.quantized_matmul(
                x, m.weight, m.scales, m.biases, group_size=m.group_size, bits=m.bits, mode=m.mode
            )
        if m.bias is not None:
            y = y + m.bias
        return y if residual is None else residual + y

    def lookup(self, ids: mx.array) -> mx.array:
        # MLX checks no bounds, and a lazy id cannot raise. A bad one reads nothing, and gives NaN.
        inside = mx.clip(ids, 0, len(self._matrix.weight) - 1)
        return mx.where((inside == ids)[:, None], self._matrix.take(inside).dense(), mx.nan)


def _experts(m: Matrix, x: mx.array, indices: mx.array) -> mx.array:
    if m.scales is None:
        # On a CPU, gather_mm takes only float32.
        rows = x if mx.default_device() == mx.gpu else x.astype(mx.float32)
        y = mx.gather_mm(rows[:, None], m.weight.swapaxes(-1, -2), rhs_indices=indices).astype(
            x.dtype
        )
    else:
        y = mx.gather_qmm(
            x[:, None],
            m.weight,
            m.scales,
            m.biases,
            rhs_indices=indices,
            group_size=m.group_size,
            bits=m.bits,
            mode=m.mode,
        )
    return y[:, 0] if m.bias is None else y[:, 0] + m.bias[indices]


def _gate(activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
    if activation == "sigmoid":
        return mx.sigmoid(gates) * x
    if activation == "silu":
        return gates * mx.sigmoid(gates) * x
    return 0.5 * gates * (1 + mx.tanh(0.7978845608 * (gates + 0.044715 * gates**3))) * x


class StockKernels:
    name = "stock"
    threads = 1
    exact = False
    native = False
    dtype: mx.Dtype | None = None

    def __init__(self) -> None:
        # Compiling fuses the activation into one GPU kernel. On a CPU it would need a compiler.
        self._gate = mx.compile(_gate, shapeless=True) if mx.default_device() == mx.gpu else _gate

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        return UnfusedProjection(
            self, [StockLinear(part.for_stock()) for part in parts], norm, gate
        )

    def experts(self, stacked: Matrix) -> Callable[[mx.array, mx.array], mx.array]:
        mx.eval((stacked := stacked.for_stock()).arrays)
        return partial(_experts, stacked)

    def delta_net(self, spec: DeltaSpec) -> Attention:
        return cast(Attention, StockDeltaNet(spec))

    def attention(self, spec: AttentionSpec) -> Attention:
        return cast(Attention, StockAttention(spec))  # it takes only our own layout and caches

    def fuse(self, parts: LayerParts) -> LayerFunction:
        return parts.run

    run_layers = staticmethod(run_in_turn)

    def layout(self, spans: list[Span]) -> list[StockSpan]:
        return [StockSpan(span) for span in spans]

    def norm(self, gain: mx.array, eps: float) -> Norm:
        mx.eval(gain)
        return Norm(gain, eps)

    def rms_norm(
        self, x: mx.array, norm: Norm, residual: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        y = mx.fast.rms_norm(x, norm.gain, norm.eps)
        y = y if residual is None else residual + y
        return y if scale == 1 else y * scale

    def soft_cap(self, x: mx.array, cap: float) -> mx.array:
        return mx.tanh(x / cap) * cap

    def gate(self, activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
        return self._gate(activation, gates, x)

    def convolve(self, x: mx.array, base: mx.array, delta: mx.array, slots: mx.array) -> mx.array:
        taps, rows = len(base), len(x)
        groups = delta.shape[1] // taps
        kernels = base.reshape(taps, groups, -1) + delta.reshape(rows, taps, groups, 1)
        kernels = kernels * (mx.arange(taps) <= slots[:, None])[..., None, None]
        padded = mx.pad(x.reshape(rows, groups, -1), [(taps, 0), (0, 0), (0, 0)])
        terms = [kernels[:, t] * padded[taps - t : taps - t + rows] for t in range(taps)]
        return sum(terms[1:], terms[0]).reshape(x.shape)

    def softmax(self, logits: mx.array, scale: float = 1.0) -> mx.array:
        return mx.softmax(logits.astype(mx.float32) * scale, axis=-1)

    def log_softmax(self, logits: mx.array) -> mx.array:
        logits = logits.astype(mx.float32)
        shifted = logits - logits.max(axis=-1, keepdims=True)  # or large logits would lose digits
        return shifted - mx.logsumexp(shifted, axis=-1, keepdims=True)

    def entropy(self, logits: mx.array) -> mx.array:
        logprobs = self.log_softmax(logits)
        surprise = mx.where(mx.isneginf(logprobs), 0, -logprobs)  # 0 * inf would be NaN
        return (mx.exp(logprobs) * surprise).sum(axis=-1)

    def dot_rows(self, x: mx.array, table: mx.array) -> mx.array:
        return x @ table.T

    def overflowed(self, logits: mx.array) -> mx.array:
        top = logits.max(axis=-1)  # NaN, if any logit is
        return mx.isnan(top - top)  # in fewer operations than mx.isfinite

    def top_k(self, logits: mx.array, k: int) -> mx.array:
        return mx.argpartition(-logits, k - 1, axis=-1)[:, :k].astype(mx.int32)

    def probs(self, logits: mx.array, filters: Filters) -> mx.array:
        return probs(logits, filters)

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        return sample(logits, keys, filters)
