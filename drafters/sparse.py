"""A sparse cache: the target drafts for itself, over a few of its own keys.

At a long context a step spends most of its time reading the cache, and most of the attention goes
to a small part of it. So, as in MagicDec (arXiv 2408.11049), each head drafts over the latest
tokens and a chosen few. As in Vegas (arXiv 2602.07223), the last verify pass's attention chooses.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from specdec import Cache, DraftContext, Rows, SpecdecError, Target
from specdec.learned import BuildsDrafts, DraftBuilder, Head

CHUNK = 32  # keys are chosen so many at a time, which is how they lie in memory
RECENT = 2  # the last chunks, which are always chosen, as is the first
ODDS = 10  # measured on news: a draft's odds of standing are about so many times its token's own


@dataclass
class State:
    context: DraftContext
    cache: Cache


class SparseDrafter(BuildsDrafts):
    """Each head of each layer sees up to `budget` tokens, which are chosen again in each round."""

    reads_cache = True

    def __init__(self, budget: int = 512) -> None:
        smallest = (1 + RECENT) * CHUNK
        if not isinstance(budget, int) or budget < smallest:
            raise SpecdecError(f"drafter.budget must be {smallest} tokens or more, not {budget!r}.")
        self.budget = budget

    @property
    def name(self) -> str:
        return f"sparse {self.budget}"

    def attach(self, target: Target) -> None:
        if not target.new_cache().kv_heads:
            raise SpecdecError(
                f"The keys of {target.name} cannot be viewed, as drafter=sparse needs. "
                "Use a tuned family without longrope, or another drafter."
            )
        self._target, self._head = target, Head(target, lambda logits: logits)

    def start(self, context: DraftContext) -> State:
        assert context.cache
        context.cache.track_attention(CHUNK)
        return State(context, context.cache)

    def build_drafts(self, states: Sequence[State], builders: Sequence[DraftBuilder]) -> None:
        live = list(zip(states, builders, strict=True))
        with ExitStack() as views:
            for state, builder in live:
                views.enter_context(state.cache.view(self._choose(state.cache)))
                builder.beam = builder.beam if self._target.takes_trees else 1
            while live:
                outputs = self._target.forward([_tips(s.cache, builder) for s, builder in live])
                for (_, builder), output in zip(live, outputs, strict=True):
                    builder.add(
                        self._head, output.logits, confidence=self._confidence(output.logits)
                    )
                live = [(state, builder) for state, builder in live if builder.goes_on()]

    def _confidence(self, logits: mx.array) -> mx.array:
        """The target mostly agrees with itself, even where no token is likely."""
        best = self._target.kernels.softmax(logits).max(axis=1)
        return ODDS * best / (ODDS * best + 1 - best)

    def _choose(self, cache: Cache) -> list[np.ndarray]:
        """For each layer, (KV heads, budget) positions."""
        chosen = []
        for weights in map(np.array, cache.attention()):  # (KV heads, chunks)
            weights[:, 0] = weights[:, -RECENT:] = np.inf
            # Of equal chunks the latest win, so the first round has StreamingLLM's choice.
            chunks = np.argsort(weights, kind="stable")[:, -(self.budget // CHUNK) :]
            positions = (CHUNK * chunks[..., None] + np.arange(CHUNK)).reshape(len(chunks), -1)
            chosen.append(np.minimum(positions, cache.length - 1))
        return chosen


def _tips(cache: Cache, builder: DraftBuilder) -> Rows:
    """A view commits nothing, so the anchor stays as its first pending row."""
    parents = builder.parents and [1 + parent for parent in builder.parents]
    return Rows(cache, builder.tips, parents=parents)
