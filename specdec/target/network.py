"""What `Target` needs from a model's layers."""

from collections.abc import Sequence
from typing import Literal, Protocol

import mlx.core as mx

from specdec.kernels import Kernels, LayerCache, Projection, Span

# A hidden state to return: the output of layer i, -1 for the first layer's input, or "final" for
# what the head reads, which is after the final norm.
Tap = int | Literal["final"]


class Network(Protocol):
    kernels: Kernels
    vocab_size: int
    hidden_size: int
    depth: int
    nbytes: int  # of the weights that one pass reads
    tuned: bool  # built from our fused layers, not run through mlx-lm's
    takes_trees: bool
    takes_embeddings: bool  # (rows, hidden), in place of `tokens`

    @property
    def embedding(self) -> Projection: ...

    @property
    def head(self) -> Projection:
        """Without the final norm before it, or any scaling or cap after it."""

    def new_caches(self) -> list[LayerCache]: ...

    def with_layers(self, kept: Sequence[int]) -> "Network":
        """A network of only these layers, in rising order, on the same weights."""

    def __call__(
        self,
        tokens: mx.array,
        spans: list[Span],
        caches: list[list[LayerCache]],
        scored: list[int],
        taps: Sequence[Tap],
    ) -> tuple[mx.array, dict[Tap, mx.array]]:
        """Returns logits for the last `scored` rows of each span, and the taps of all rows."""
