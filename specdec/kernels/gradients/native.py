"""Training's operators as our C++ primitives, each with a written-out gradient."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from specdec.kernels.gradients.attention import KeyRanges
from specdec.kernels.gradients.stock import StockGradients
from specdec.kernels.interface import Activation, AttentionSpec, Filters, Norm
from specdec.kernels.native import NativeKernels


def _differentiable(
    forward: Callable[..., mx.array], backward: Callable[..., Any], *inputs: mx.array
) -> mx.array:
    """Runs `forward(*inputs)`. `backward(*inputs, dy)` must return each input's gradient."""
    function: Any = mx.custom_function(forward)

    @function.vjp
    def vjp(primals: Any, gradient: mx.array, _: mx.array) -> Any:
        return backward(*(primals if len(inputs) > 1 else [primals]), gradient)

    return function(*inputs)


def _cut(flat: mx.array, like: Sequence[mx.array]) -> tuple[mx.array, ...]:
    pieces = mx.split(flat.flatten(), list(accumulate(x.size for x in like[:-1])))
    return tuple(piece.reshape(x.shape) for piece, x in zip(pieces, like, strict=True))


class NativeGradients(StockGradients):
    native = True

    def __init__(self, kernels: NativeKernels, byte_products: bool) -> None:
        self.name, self.threads = kernels.name, kernels.threads
        self.cpu_threads = kernels.cpu_threads
        self._forward, self._module, self._backend = kernels, kernels.module, kernels.backend
        self._bytes = byte_products

    def product(
        self, a: mx.array, b: mx.array, flip: str = "", added: mx.array | None = None
    ) -> mx.array:
        self.pause(a, b)
        return self._module.matmul(
            self._backend, a, "a" in flip, b, "b" in flip, added, self._bytes
        )

    def linear(self, x: mx.array, weight: mx.array, added: mx.array | None = None) -> mx.array:
        def forward(x: mx.array, weight: mx.array, *added: mx.array) -> mx.array:
            return self.product(x, weight, "", *added)

        def backward(x: mx.array, weight: mx.array, *rest: mx.array) -> tuple[mx.array, ...]:
            dy = rest[-1]  # a frozen side's gradient is never evaluated
            return self.product(dy, weight, "b"), self.product(dy, x, "ab"), *[dy] * (len(rest) - 1)

        return _differentiable(forward, backward, x, weight, *([] if added is None else [added]))

    def rms_norm(
        self, x: mx.array, norm: Norm, residual: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        eps = norm.eps

        def backward(x: mx.array, gain: mx.array, dy: mx.array) -> tuple[mx.array, mx.array]:
            both = self._module.rms_norm_gradient(self._backend, x, gain, eps, dy)
            return both[: len(x)], both[len(x) :].sum(axis=0)

        def forward(x: mx.array, gain: mx.array) -> mx.array:
            return self._forward.rms_norm(x, Norm(gain, eps))

        y = _differentiable(forward, backward, x, norm.gain)
        y = y if residual is None else residual + y
        return y if scale == 1 else y * scale

    def gate(self, activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
        if activation != "silu":
            return super().gate(activation, gates, x)

        def backward(gates: mx.array, x: mx.array, dy: mx.array) -> tuple[mx.array, ...]:
            return _cut(self._module.silu_gate_gradient(self._backend, gates, x, dy), [gates, x])

        return _differentiable(lambda g, x: self._forward.gate("silu", g, x), backward, gates, x)

    def convolve(self, x: mx.array, base: mx.array, delta: mx.array, slots: mx.array) -> mx.array:
        def run(x: mx.array, base: mx.array, delta: mx.array, dy: mx.array | None = None) -> Any:
            y = self._module.convolve(self._backend, x, base, delta, slots, dy)
            return y if dy is None else _cut(y, [x, base, delta])

        return _differentiable(run, run, x, base, delta)

    def rotate(self, x: mx.array, cos: mx.array, sin: mx.array, dim: int) -> mx.array:
        rotate, backend = self._module.rotate, self._backend
        return _differentiable(
            lambda x: rotate(backend, x, cos, sin, dim),
            lambda _, dy: rotate(backend, dy, cos, -sin, dim),
            x,
        )

    def attend(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        key_ranges: KeyRanges,
        spec: AttentionSpec,
    ) -> mx.array:
        rest = mx.array(key_ranges.order), mx.array(key_ranges.ranges), spec.head_dim, spec.scale

        def run(q: mx.array, k: mx.array, v: mx.array, dy: mx.array | None = None) -> Any:
            inputs = self._module.BranchInputs(q, k, v, *rest)
            y = self._module.branch_attention(self._backend, inputs, dy)
            return y if dy is None else _cut(y, [q, k, v])

        return _differentiable(run, run, queries, keys, values)

    def cross_entropy(self, logits: mx.array, probs: mx.array, picks: mx.array) -> mx.array:
        return self._loss(self._module.cross_entropy, logits, probs, picks)

    def overlap(self, logits: mx.array, probs: mx.array, picks: mx.array) -> mx.array:
        return self._loss(self._module.overlap, logits, probs, picks)

    def _loss(self, primitive: Any, logits: mx.array, probs: mx.array, picks: mx.array) -> mx.array:
        def run(logits: mx.array, dy: mx.array | None = None) -> mx.array:
            return primitive(self._backend, logits, probs, picks, dy)

        return _differentiable(run, run, logits)

    def entropy(self, logits: mx.array) -> mx.array:
        """It has no gradient."""
        return self._forward.entropy(mx.stop_gradient(logits))

    def softmax(self, logits: mx.array, scale: float = 1.0) -> mx.array:
        """It has no gradient."""
        return self._forward.softmax(mx.stop_gradient(logits), scale)

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        return self._forward.sample(mx.stop_gradient(logits), keys, filters)

    def race(self, logits: mx.array, keys: list[int], filters: Filters, count: int) -> mx.array:
        return self._forward.race(mx.stop_gradient(logits), keys, filters, count)
