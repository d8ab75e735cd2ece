"""Projections, norms and activations on stock MLX."""

from collections.abc import Sequence

import mlx.core as mx

from specdec.kernels.interface import (
    Activation,
    AttentionSpec,
    Filters,
    LayerFunction,
    LayerParts,
    Matrix,
    Norm,
    Projection,
    Span,
)
from specdec.kernels.stock.attention import StockAttention, StockSpan
from specdec.kernels.stock.sample import sample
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
        m = self._matrix
        scales, biases = (None if a is None else a[ids] for a in (m.scales, m.biases))
        return Matrix(m.weight[ids], scales, biases, m.bits, m.group_size, m.mode).dense()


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

    def __init__(self) -> None:
        # Compiling fuses the activation into one GPU kernel. On a CPU it would need a compiler.
        self._gate = mx.compile(_gate, shapeless=True) if mx.default_device() == mx.gpu else _gate

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        return UnfusedProjection(self, [StockLinear(part) for part in parts], norm, gate)

    def attention(self, spec: AttentionSpec) -> StockAttention:
        return StockAttention(spec)

    def fuse(self, parts: LayerParts) -> LayerFunction:
        return parts.run

    def layout(self, spans: list[Span]) -> list[StockSpan]:
        return [StockSpan(span) for span in spans]

    def norm(self, gain: mx.array, eps: float) -> Norm:
        mx.eval(gain)
        return Norm(gain, eps)

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        return mx.fast.rms_norm(x, norm.gain, norm.eps)

    def gate(self, activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
        return self._gate(activation, gates, x)

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        return sample(logits, keys, filters)
