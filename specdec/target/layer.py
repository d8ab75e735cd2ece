"""The pre-norm decoder layer that targets and learned drafters are both built from."""

from collections.abc import Callable
from typing import Generic, TypeVar, final

import mlx.core as mx

from specdec.kernels import (
    Attention,
    Kernels,
    LayerCache,
    LayerFunction,
    LayerParts,
    Layout,
    Projection,
)

# (rows, residual) -> residual + f(rows), as a projection is called. Any norm is inside it.
FeedForward = Callable[[mx.array, mx.array], mx.array]


class Mixer:
    """Attention or a recurrence, between its two projections. Any norm is inside `qkv`."""

    def __init__(self, qkv: Projection, attend: Attention, out: Projection) -> None:
        self.qkv, self.attend, self.out = qkv, attend, out
        self.nbytes = qkv.nbytes + out.nbytes

    @final  # a fused layer runs the parts, not this
    def __call__(
        self,
        x: mx.array,
        layout: Layout,
        caches: list[LayerCache],
        residual: mx.array | None = None,
    ) -> mx.array:
        return self.out(self.attend(self.qkv(x), layout, caches), residual)


class GatedMlp:
    """The usual feed-forward half. Any norm, and the activation, are inside `gate_up`."""

    def __init__(self, gate_up: Projection, down: Projection) -> None:
        self.gate_up, self.down = gate_up, down
        self.nbytes = gate_up.nbytes + down.nbytes

    @final
    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        return self.down(self.gate_up(x), residual)


M = TypeVar("M", bound=Mixer, covariant=True)


class Layer(Generic[M]):
    """Call `run(rows, layout, caches)`, with this layer's cache of each sequence.

    With a gated MLP, the kernels fuse the whole layer into one primitive if they can.
    """

    def __init__(self, kernels: Kernels, attention: M, feed_forward: FeedForward) -> None:
        def run_apart(x: mx.array, layout: Layout, caches: list[LayerCache]) -> mx.array:
            x = attention(x, layout, caches, x)
            return feed_forward(x, x)

        self.attention = attention
        self.nbytes = attention.nbytes + getattr(feed_forward, "nbytes", 0)
        self.run: LayerFunction = run_apart
        if isinstance(feed_forward, GatedMlp):
            mixing = attention.qkv, attention.attend, attention.out
            self.run = kernels.fuse(LayerParts(*mixing, feed_forward.gate_up, feed_forward.down))
