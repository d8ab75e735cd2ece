"""Drafting a token at a time from the target's hidden states, as MTP and EAGLE-3 do.

Row t pairs the target's state at position t with token t + 1, and predicts token t + 2. Rows past
the anchor have only the drafter's own state to go on, so they are dropped after every round.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Protocol

import mlx.core as mx

from drafters.growth import Grows, Growth
from drafters.layers import CATCH_UP_CHUNK, State, add_rows, join, new_cache, skip_unseen
from specdec import Draft, DraftContext, LearnedDrafter
from specdec.learned import Head

FEW_ROWS = 8  # so few cost no more than one, since a pass is bound by memory

Feed = tuple[mx.array, mx.array]  # some rows' tokens, and their states


class StepModel(Protocol):
    kernels: Any
    layers: Sequence[Any]
    head: Head

    def read(self, taps: Mapping[Any, mx.array]) -> mx.array:
        """The states that rows start from."""

    def remember(self, tokens: mx.array, states: mx.array, layout: Any, caches: list[Any]) -> None:
        """Caches rows whose predictions are not needed."""

    def step(
        self, tokens: mx.array, states: mx.array, layout: Any, caches: list[Any]
    ) -> tuple[mx.array, mx.array]:
        """What the head scores, and the states for the next step."""


class StepDrafter(Grows, LearnedDrafter):
    model: StepModel

    def start(self, context: DraftContext) -> State:
        return State(context, new_cache(self.model))

    def commit(self, state: State, tokens: Sequence[int], taps: dict[Any, mx.array]) -> None:
        may_skip = len(self.model.layers) == 1 and not state.unseen
        start = skip_unseen(self.model, state.cache, len(tokens)) if may_skip else 0
        state.unseen.append({tap: rows[start:] for tap, rows in taps.items()} if start else taps)

    def _grow(self, states: Sequence[State], growths: Sequence[Growth]) -> list[Draft]:
        model = self.model
        live = [(s.cache, g, self._catch_up(s)) for s, g in zip(states, growths, strict=True)]
        while live:
            caches, growing, feeds = zip(*live, strict=True)
            tokens, hidden = map(join, zip(*feeds, strict=True))
            counts = [len(own) for own, _ in feeds]
            parents = [growth.parents if growth.depth else None for growth in growing]
            scored, carried = model.step(tokens, hidden, *add_rows(model, caches, counts, parents))
            if not growing[0].depth:
                for cache in caches:
                    cache.commit()  # these rows came from the target, and the last is the anchor's
                if len(scored) > len(live):
                    last = mx.array([end - 1 for end in accumulate(counts)])
                    scored, carried, counts = scored[last], carried[last], [1] * len(live)
            for growth, logits in zip(growing, _split(model.head(scored), counts), strict=True):
                growth.add(model.head, logits)
            live = [
                (cache, growth, (growth.tips, growth.carry(own)))
                for cache, growth, own in zip(caches, growing, _split(carried, counts), strict=True)
                if growth.goes_on()
            ]
        return [growth.draft() for growth in growths]

    def _catch_up(self, state: State) -> Feed:
        """Drops the last draft's rows, and returns those still to be fed."""
        model, cache = self.model, state.cache
        cache.rollback()
        tokens = mx.array(list(state.context.tokens[cache.length + 1 :]), mx.int32)
        states = model.read({tap: join([t[tap] for t in state.unseen]) for tap in self.taps})
        state.unseen = []
        while len(tokens) > FEW_ROWS:
            count = min(len(tokens) - 1, CATCH_UP_CHUNK)
            model.remember(tokens[:count], states[:count], *add_rows(model, [cache], [count]))
            cache.commit()
            mx.async_eval(cache.state)
            tokens, states = tokens[count:], states[count:]
        return tokens, states


def _split(x: mx.array, counts: Sequence[int]) -> list[mx.array]:
    return [x] if len(counts) == 1 else list(mx.split(x, list(accumulate(counts[:-1]))))
