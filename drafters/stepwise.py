"""Drafting a token at a time from the target's hidden states, as MTP and EAGLE-3 do.

Row t pairs the target's state at position t with token t + 1, and predicts token t + 2. Rows past
the anchor have only the drafter's own state to go on, so they are dropped after every round.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

import mlx.core as mx

from drafters.layers import CATCH_UP_CHUNK, add_rows, join, new_cache
from specdec import Cache, Draft, DraftContext, LearnedDrafter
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


@dataclass
class State:
    context: DraftContext
    cache: Cache
    unseen: list[Mapping[Any, mx.array]] = field(default_factory=list)  # taps
    tokens: list[mx.array] = field(default_factory=list)  # the latest draft
    confidence: list[mx.array] = field(default_factory=list)

    def goes_on(self) -> bool:
        ask = self.context.goes_on
        if ask is None:
            mx.async_eval(self.tokens[-1])  # the device works while the next step is built
            return True
        mx.eval(self.tokens[-1], self.confidence[-1])
        return ask({"confidence": [float(value) for value in self.confidence]})


class StepDrafter(LearnedDrafter):
    model: StepModel

    def start(self, context: DraftContext) -> State:
        return State(context, new_cache(self.model))

    def commit(self, state: State, tokens: Sequence[int], taps: dict[Any, mx.array]) -> None:
        state.unseen.append(taps)

    def propose(self, state: State, width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[State], widths: Sequence[int]) -> list[Draft]:
        live = [(s, width, self._catch_up(s)) for s, width in zip(states, widths, strict=True)]
        while live:
            feeds = self._step([state for state, _, _ in live], [feed for _, _, feed in live])
            live = [
                (state, width, feed)
                for (state, width, _), feed in zip(live, feeds, strict=True)
                if len(state.tokens) < width and state.goes_on()
            ]
        return [Draft(join(s.tokens), {"confidence": join(s.confidence)}) for s in states]

    def _step(self, states: list[State], feeds: list[Feed]) -> list[Feed]:
        """Adds a token to each draft, in one pass, and returns what the next step would be fed."""
        model, counts = self.model, [len(tokens) for tokens, _ in feeds]
        tokens, hidden = map(join, zip(*feeds, strict=True))
        layout, caches = add_rows(model, [state.cache for state in states], counts)
        scored, carried = model.step(tokens, hidden, layout, caches)
        if len(scored) > len(states):
            last = mx.array([end - 1 for end in accumulate(counts)])
            scored, carried = scored[last], carried[last]
        for state, logits in zip(states, _by_row(model.head(scored)), strict=True):
            if not state.tokens:
                state.cache.commit()  # these rows came from the target
            token, confidence = model.head.draw(logits, state.context, state.tokens)
            state.tokens.append(token)
            state.confidence.append(confidence)
        return [(s.tokens[-1], own) for s, own in zip(states, _by_row(carried), strict=True)]

    def _catch_up(self, state: State) -> Feed:
        """Drops the last draft's rows, and returns those still to be fed."""
        model, cache = self.model, state.cache
        cache.rollback()
        tokens = mx.array(list(state.context.tokens[cache.length + 1 :]), mx.int32)
        states = model.read({tap: join([t[tap] for t in state.unseen]) for tap in self.taps})
        state.unseen, state.tokens, state.confidence = [], [], []
        while len(tokens) > FEW_ROWS:
            count = min(len(tokens) - 1, CATCH_UP_CHUNK)
            model.remember(tokens[:count], states[:count], *add_rows(model, [cache], [count]))
            cache.commit()
            mx.async_eval(cache.state)
            tokens, states = tokens[count:], states[count:]
        return tokens, states


def _by_row(x: mx.array) -> list[mx.array]:
    return [x] if len(x) == 1 else list(mx.split(x, len(x)))
