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
    Mixture,
    MixtureParts,
    Projection,
)

# (rows, residual) -> residual + f(rows), as a projection is called. Any norm is inside it.
FeedForward = Callable[[mx.array, mx.array], mx.array]


class Mixer:
    """Attention or a recurrence, between its two projections. Any norm is inside `qkv`."""

    def __init__(self, qkv: Projection, attend: Attention, out: Projection) -> None:
        self.qkv, self.attend, self.out = qkv, attend, out
        self.nbytes = qkv.nbytes + out.nbytes

    @property
    def parts(self) -> tuple[Projection, Attention, Projection]:
        return self.qkv, self.attend, self.out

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


class MixtureOfExperts:
    def __init__(self, mixture: Mixture) -> None:
        self.mixture, self.nbytes = mixture, mixture.nbytes

    @final
    def __call__(self, x: mx.array, residual: mx.array) -> mx.array:
        return self.mixture(x, residual)


M = TypeVar("M", bound=Mixer, covariant=True)


class Layer(Generic[M]):
    """Call `run(rows, layout, caches)`, with this layer's cache of each sequence.

    With a gated MLP or experts, the kernels fuse the whole layer into one primitive if they can.
    """

    def __init__(self, kernels: Kernels, attention: M, feed_forward: FeedForward) -> None:
        def run_apart(x: mx.array, layout: Layout, caches: list[LayerCache]) -> mx.array:
            x = attention(x, layout, caches, x)
            return feed_forward(x, x)

        self.attention, self.feed_forward = attention, feed_forward
        self.nbytes = attention.nbytes + getattr(feed_forward, "nbytes", 0)
        self.run: LayerFunction = run_apart
        if isinstance(feed_forward, GatedMlp):
            mlp = feed_forward.gate_up, feed_forward.down
            self.run = kernels.fuse(LayerParts(*attention.parts, *mlp))
        elif isinstance(feed_forward, MixtureOfExperts):
            self.run = kernels.fuse(MixtureParts(*attention.parts, feed_forward.mixture))
