"""A stack of fused layers, on either set of kernels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Generic, Protocol, Self, TypeVar

import mlx.core as mx

from specdec.kernels import Kernels, LayerCache, Layout, Norm, Projection, Span
from specdec.target.layer import Layer, Mixer
from specdec.target.network import Tap


class StackLayer(Protocol):
    nbytes: int

    @property
    def attention(self) -> Mixer: ...


L = TypeVar("L", bound=StackLayer)


class Stack(ABC, Generic[L]):
    """Embedding, layers, final norm and head."""

    tuned, takes_embeddings = True, False

    def __init__(
        self,
        kernels: Kernels,
        embedding: Projection,
        layers: Sequence[L],
        norm: Norm,
        head: Projection,  # the embedding itself, if they are tied
        vocab_size: int,
        takes_trees: bool = True,
    ) -> None:
        self.kernels, self.embedding, self.layers, self.norm = kernels, embedding, layers, norm
        self.head, self.vocab_size, self.takes_trees = head, vocab_size, takes_trees
        self.hidden_size, self.depth = norm.gain.size, len(layers)
        self.nbytes = sum(layer.nbytes for layer in layers) + head.nbytes

    def new_caches(self) -> list[LayerCache]:
        return [layer.attention.attend.new_cache() for layer in self.layers]

    def with_layers(self, kept: Sequence[int]) -> Self:
        stack = copy.copy(self)
        stack.layers, stack.depth = [self.layers[i] for i in kept], len(kept)
        stack.nbytes -= sum(layer.nbytes for i, layer in enumerate(self.layers) if i not in kept)
        return stack

    def __call__(
        self,
        tokens: mx.array,
        spans: list[Span],
        caches: list[list[LayerCache]],
        scored: list[int],
        taps: Sequence[Tap],
    ) -> tuple[mx.array, dict[Tap, mx.array]]:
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
        """At least the `wanted` layers' outputs, with their numbers. The first input is -1."""

    def _logits(self, x: mx.array) -> mx.array:
        return self.head(x)


class PreNormStack(Stack[Layer[Mixer]]):
    takes_embeddings = True

    def _residual_stream(
        self, tokens: mx.array, layout: Layout, caches: list[list[LayerCache]], wanted: list[int]
    ) -> Iterator[tuple[int, mx.array]]:
        x = tokens if tokens.ndim == 2 else self.embedding.lookup(tokens)
        runs = [layer.run for layer in self.layers]
        for first, end in pairwise([0, *(i + 1 for i in wanted)]):
            x = self.kernels.run_layers(runs[first:end], x, layout, caches[first:end])
            yield end - 1, x
