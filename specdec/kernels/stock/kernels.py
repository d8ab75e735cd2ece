"""Projections, norms and activations on stock MLX."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import mlx.core as mx

from specdec.kernels.interface import (
    Activation,
    Attention,
    AttentionSpec,
    DeltaSpec,
    Experts,
    Filters,
    LayerFunction,
    LayerParts,
    Matrix,
    Mixture,
    MixtureParts,
    MixtureSpec,
    Norm,
    Projection,
    Span,
    run_in_turn,
)
from specdec.kernels.stock.attention import StockAttention
from specdec.kernels.stock.compiling import compiled_on_gpu
from specdec.kernels.stock.delta_net import StockDeltaNet
from specdec.kernels.stock.layout import StockSpan
from specdec.kernels.stock.linear import StockLinear, run_experts, stacked
from specdec.kernels.stock.penalties import penalise
from specdec.kernels.stock.sample import probs, sample
from specdec.kernels.unfused import UnfusedMixture, UnfusedProjection, race_by_draws

MLX_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")


@compiled_on_gpu
def _gate(activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
    if activation == "sigmoid":
        return mx.sigmoid(gates) * x
    if activation == "silu":
        return gates * mx.sigmoid(gates) * x
    return 0.5 * gates * (1 + mx.tanh(0.7978845608 * (gates + 0.044715 * gates**3))) * x


class StockKernels:
    name = "stock"
    threads = 1
    cpu_threads: int | None = None
    exact = False
    native = False
    takes_trees = True
    dtype: mx.Dtype | None = None

    def expands(self, mode: str, of_experts: bool) -> bool:
        return mode not in MLX_MODES

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        parts = [part.for_stock() if self.expands(part.mode, False) else part for part in parts]
        whole = stacked(parts)
        linears = [self._linear(whole)] if whole else list(map(self._linear, parts))
        return UnfusedProjection(self, linears, norm, gate)

    def _linear(self, matrix: Matrix) -> StockLinear:
        return StockLinear(matrix)

    def experts(self, stacked: Matrix) -> Experts:
        stacked = stacked.for_stock()
        mx.eval(stacked.arrays)
        return partial(run_experts, stacked)

    def mixture(self, spec: MixtureSpec) -> Mixture:
        return UnfusedMixture(self, spec)

    def delta_net(self, spec: DeltaSpec) -> Attention:
        return cast(Attention, StockDeltaNet(spec))

    def attention(self, spec: AttentionSpec) -> Attention:
        return cast(Attention, StockAttention(spec))  # it takes only our own layout and caches

    def fuse(self, parts: LayerParts | MixtureParts) -> LayerFunction:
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
        return _gate(activation, gates, x)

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

    def race(self, logits: mx.array, keys: list[int], filters: Filters, count: int) -> mx.array:
        return race_by_draws(self, logits, keys, filters, count)

    penalise = staticmethod(penalise)
    probs = staticmethod(probs)
    sample = staticmethod(sample)
