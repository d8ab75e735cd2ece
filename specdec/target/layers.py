"""The fused layers that models are built from, on either set of kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import mlx.core as mx

from specdec.kernels import Kernels, LayerCache, LayerParts, Norm, Projection, Span

# A hidden state to return: the output of layer i, -1 for the embeddings, or the last layer's
# output after the final norm.
Tap = int | Literal["final"]


class Layer:
    """A pre-norm decoder layer."""

    def __init__(self, kernels: Kernels, parts: LayerParts) -> None:
        self.run = kernels.fuse(parts)
        self.new_cache = parts.attention.new_cache
        self.nbytes = sum(p.nbytes for p in (parts.qkv, parts.out, parts.gate_up, parts.down))


@dataclass(frozen=True)
class Network:
    kernels: Kernels
    embedding: Projection
    layers: list[Layer]
    norm: Norm
    head: Projection  # the embedding itself, if they are tied
    vocab_size: int
    hidden_size: int

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def nbytes(self) -> int:
        """The weights that one pass reads."""
        return sum(layer.nbytes for layer in self.layers) + self.head.nbytes

    def new_caches(self) -> list[LayerCache]:
        return [layer.new_cache() for layer in self.layers]

    def __call__(
        self,
        tokens: mx.array,
        spans: list[Span],
        caches: list[list[LayerCache]],
        wanted: list[int],
        taps: Sequence[Tap],
    ) -> tuple[mx.array, dict[Tap, mx.array]]:
        """Returns the logits of the `wanted` rows, and the taps of all rows."""
        layout = self.kernels.layout(spans)
        x = self.embedding.lookup(tokens)
        states: dict[Tap, mx.array] = {-1: x}
        for i, layer in enumerate(self.layers):
            states[i] = x = layer.run(x, layout, [cache[i] for cache in caches])
        states["final"] = x = self.kernels.rms_norm(x, self.norm)
        if not wanted:
            logits = mx.zeros((0, self.vocab_size))
        else:
            logits = self.head(x if len(wanted) == len(tokens) else x[mx.array(wanted)])
        return logits, {tap: states[tap] for tap in taps}
