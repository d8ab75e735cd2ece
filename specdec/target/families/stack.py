"""A stack of fused layers, on either set of kernels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Generic, Protocol, Self, TypeVar

import mlx.core as mx

from specdec.kernels import Attention, Kernels, LayerCache, Layout, Norm, Projection
from specdec.target.layer import Layer, Mixer, MixtureOfExperts
from specdec.target.network import Packed, Result, Tap


class StackLayer(Protocol):
    nbytes: int

    @property
    def attention(self) -> Mixer: ...


L = TypeVar("L", bound=StackLayer)


@dataclass(frozen=True)
class Scales:
    """Granite's multipliers.

    The fused layers cannot scale what they add to the residual stream, so they run on the stream
    divided by `residual`. Their norms give the same result once eps is divided by `residual`**2.
    """

    embedding: float = 1.0
    residual: float = 1.0  # on each sublayer's output
    logits: float = 1.0


UNSCALED = Scales()


class Stack(ABC, Generic[L]):
    """Embedding, layers, final norm and head."""

    tuned = exact = packs = takes_trees = True
    path, takes_embeddings = "", False

    def __init__(
        self,
        kernels: Kernels,
        embedding: Projection,
        layers: Sequence[L],
        norm: Norm,
        head: Projection,  # the embedding itself, if they are tied
        vocab_size: int,
        scales: Scales = UNSCALED,
    ) -> None:
        self.kernels, self.embedding, self.layers, self.norm = kernels, embedding, layers, norm
        self.head, self.vocab_size = head, vocab_size
        self.hidden_size, self.depth, self.scales = norm.gain.size, len(layers), scales
        halves = (getattr(layer, "feed_forward", None) for layer in layers)
        self.has_experts = any(isinstance(half, MixtureOfExperts) for half in halves)
        self.nbytes = sum(layer.nbytes for layer in layers) + head.nbytes

    def new_caches(self) -> list[LayerCache]:
        return [layer.attention.attend.new_cache() for layer in self.layers]

    def with_layers(self, kept: Sequence[int]) -> Self:
        stack = copy.copy(self)
        stack.layers, stack.depth = [self.layers[i] for i in kept], len(kept)
        stack.nbytes -= sum(layer.nbytes for i, layer in enumerate(self.layers) if i not in kept)
        return stack

    def __call__(self, batch: Packed) -> Result:
        tokens, spans, caches, scored, taps = batch
        by_layer = [list(layer) for layer in zip(*caches, strict=True)]
        wanted = sorted({self.depth - 1, *(tap for tap in taps if tap != "final")})
        stream = self._residual_stream(tokens, self.kernels.layout(spans), by_layer, wanted)
        states: dict[Tap, mx.array] = dict(stream)
        states["final"] = x = self.kernels.rms_norm(states[self.depth - 1], self.norm)

        ends = accumulate(span.rows for span in spans)
        rows = [row for end, n in zip(ends, scored, strict=True) for row in range(end - n, end)]
        if not rows:
            logits = mx.zeros((0, self.vocab_size))
        else:
            logits = self._logits(x if len(rows) == len(tokens) else x[mx.array(rows)])
        return logits, {tap: states[tap] for tap in taps}

    @abstractmethod
    def _residual_stream(
        self, tokens: mx.array, layout: Layout, caches: list[list[LayerCache]], wanted: list[int]
    ) -> Iterator[tuple[int, mx.array]]:
        """Yields (layer, output) for at least the `wanted` layers. -1 is the first's input."""

    def _logits(self, x: mx.array) -> mx.array:
        return _scaled(self.head(x), self.scales.logits)


class PreNormStack(Stack[Layer[Mixer]]):
    takes_embeddings = True

    def with_attention(self, attention: Sequence[Attention]) -> Self:
        """A copy that shares the weights, with another attention operator in each layer."""
        stack = copy.copy(self)
        stack.layers = [
            Layer(self.kernels, Mixer(old.attention.qkv, new, old.attention.out), old.feed_forward)
            for old, new in zip(self.layers, attention, strict=True)
        ]
        return stack

    def _residual_stream(
        self, tokens: mx.array, layout: Layout, caches: list[list[LayerCache]], wanted: list[int]
    ) -> Iterator[tuple[int, mx.array]]:
        x = tokens if tokens.ndim == 2 else self.embedding.lookup(tokens)
        parts = x.shape[1] // self.hidden_size
        x, *added = mx.split(x, parts, axis=1) if parts > 1 else [x]
        x = _scaled(x, self.scales.embedding / self.scales.residual)
        runs = [layer.run for layer in self.layers]
        for first, end in pairwise([0, *(i + 1 for i in sorted({*wanted, *range(len(added))}))]):
            x = self.kernels.run_layers(runs[first:end], x, layout, caches[first:end])
            if 0 < end <= len(added):
                x = x + added[end - 1]
            yield end - 1, _scaled(x, self.scales.residual)


def _scaled(x: mx.array, factor: float) -> mx.array:
    return x if factor == 1 else x * factor
