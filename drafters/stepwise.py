"""Drafting a token at a time from the target's hidden states, as MTP and EAGLE-3 do.

Row t pairs the target's state at position t with token t + 1, and predicts token t + 2. Rows past
the anchor have only the drafter's own state to go on, so they are dropped after every round.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

import mlx.core as mx

from specdec import DraftContext, LearnedDrafter
from specdec.learned import (
    PREFILL_CHUNK,
    BuildsDrafts,
    CachedModel,
    DraftBuilder,
    DraftState,
    Head,
    LayerCaches,
    Layout,
    Tap,
)

FEW_ROWS = 8  # a pass of so few costs no more than one row, since it is bound by memory

Feed = tuple[mx.array, mx.array]  # some rows' tokens, and their states


class StepModel(CachedModel, ABC):
    head: Head

    @abstractmethod
    def read(self, taps: Mapping[Tap, mx.array]) -> mx.array:
        """The states that rows start from."""

    @abstractmethod
    def remember(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> None:
        """Caches rows whose predictions are not needed."""

    @abstractmethod
    def step(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> tuple[mx.array, mx.array]:
        """What the head scores, and the states for the next step."""


Model = TypeVar("Model", bound=StepModel)


class StepDrafter(BuildsDrafts, LearnedDrafter[Model]):
    def start(self, context: DraftContext) -> DraftState:
        return DraftState(context, self.model.new_cache())

    def commit(self, state: DraftState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        state.unseen.append(taps)

    def build_drafts(self, states: Sequence[DraftState], builders: Sequence[DraftBuilder]) -> None:
        model = self.model
        live = [(s.cache, b, self._catch_up(s)) for s, b in zip(states, builders, strict=True)]
        while live:
            caches, builders, feeds = zip(*live, strict=True)
            tokens, hidden = (mx.concatenate(list(parts)) for parts in zip(*feeds, strict=True))
            counts = [len(own) for own, _ in feeds]
            parents = [builder.parents for builder in builders]
            scored, carried = model.step(tokens, hidden, *model.add_rows(caches, counts, parents))
            if not builders[0].depth:
                for cache in caches:
                    cache.commit()  # these rows came from the target, and the last is the anchor's
                if len(scored) > len(live):
                    last = mx.array([end - 1 for end in accumulate(counts)])
                    scored, carried, counts = scored[last], carried[last], [1] * len(live)
            for builder, logits in zip(builders, _split(model.head(scored), counts), strict=True):
                builder.add(model.head, logits)
            each = zip(caches, builders, _split(carried, counts), strict=True)
            live = [(cache, b, (b.tips, b.carry(own))) for cache, b, own in each if b.goes_on()]

    def _catch_up(self, state: DraftState) -> Feed:
        """Drops the last draft's rows, and returns the few that go in the first step."""
        model, cache = self.model, state.cache
        cache.rollback()
        # A second layer's keys depend on the earlier rows, so then no row can be skipped.
        states = model.read(model.take_unseen(state, skip=len(model.layers) == 1))
        tokens = mx.array(list(state.context.tokens[cache.length + 1 :]), mx.int32)
        last_chunk = (len(tokens) - 1) % PREFILL_CHUNK + 1
        cached = len(tokens) - (last_chunk if last_chunk <= FEW_ROWS else 1)
        if not cached:
            return tokens, states
        rows = tokens[:cached], states[:cached]
        model.prefill([cache], [rows], lambda x, *where: model.remember(x[0], x[1], *where))
        return tokens[cached:], states[cached:]


def _split(x: mx.array, counts: Sequence[int]) -> list[mx.array]:
    return [x] if len(counts) == 1 else list(mx.split(x, list(accumulate(counts[:-1]))))
