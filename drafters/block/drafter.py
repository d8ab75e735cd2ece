"""The rounds of a block drafter."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from drafters.block.body import BlockBody, slots_of
from drafters.block.config import BlockConfig
from drafters.growth import Grows, Growth
from drafters.layers import CATCH_UP_CHUNK, State, add_rows, join, new_cache, skip_unseen
from specdec import Draft, DraftContext, LearnedDrafter
from specdec.learned import Weights


class BlockDrafter(Grows, LearnedDrafter):
    """Where slots see later ones, it fills the whole block that it was trained on at any width."""

    kind: str
    model: BlockBody

    @property
    def name(self) -> str:
        return self.kind

    def build(self, weights: Weights) -> BlockBody:
        config = BlockConfig.read(weights, self.kind)
        self.taps = tuple(dict.fromkeys(config.taps))
        return self._body(weights, config)

    @abstractmethod
    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody: ...

    def start(self, context: DraftContext) -> State:
        return State(context, new_cache(self.model))

    def commit(self, state: State, tokens: Sequence[int], taps: dict[Any, mx.array]) -> None:
        start = 0 if state.unseen else skip_unseen(self.model, state.cache, len(tokens))
        state.unseen += [
            {tap: rows[first : first + CATCH_UP_CHUNK] for tap, rows in taps.items()}
            if start or len(tokens) > CATCH_UP_CHUNK
            else taps
            for first in range(start, len(tokens), CATCH_UP_CHUNK)
        ]

    def _grow(self, states: Sequence[State], growths: Sequence[Growth]) -> list[Draft]:
        model, config = self.model, self.model.config
        counts = [min(growth.limit, config.block_size - config.first_slot) for growth in growths]
        sizes = [n + config.first_slot if config.is_causal else config.block_size for n in counts]
        self._catch_up(states)
        caches = [state.cache for state in states]
        anchors = np.array([state.context.tokens[-1] for state in states])
        filled = model.fill(anchors, slots_of(sizes), *add_rows(model, caches, sizes))
        for cache in caches:
            cache.rollback()

        firsts = accumulate(sizes, initial=config.first_slot)
        slots = join([filled[first : first + n] for first, n in zip(firsts, counts, strict=False)])
        logits = model.score(slots)
        mx.async_eval(logits)  # the device works while the choices are built
        for growth, rows in zip(growths, pairwise(accumulate(counts, initial=0)), strict=True):
            model.choose(slots[slice(*rows)], logits[slice(*rows)], growth)
        return [growth.draft() for growth in growths]

    def _catch_up(self, states: Sequence[State]) -> None:
        while behind := [state for state in states if state.unseen]:
            pieces, caches = [s.unseen.pop(0) for s in behind], [s.cache for s in behind]
            taps = {tap: join([piece[tap] for piece in pieces]) for tap in self.taps}
            counts = [len(piece[self.taps[0]]) for piece in pieces]
            self.model.remember(taps, *add_rows(self.model, caches, counts))
            for cache in caches:
                cache.commit()
            mx.async_eval([cache.state for cache in caches])
