"""The rounds of a block drafter."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

import mlx.core as mx
import numpy as np

from drafters.block.body import BlockBody, slots_of
from drafters.block.config import BlockConfig
from specdec import DraftContext, LearnedDrafter
from specdec.learned import (
    BuildsDrafts,
    DraftBuilder,
    DraftState,
    LayerCaches,
    Layout,
    Tap,
    Weights,
)


class BlockDrafter(BuildsDrafts, LearnedDrafter[BlockBody]):
    """If its slots attend to later ones, it computes the whole block whatever the width."""

    kind: str

    @property
    def name(self) -> str:
        return self.kind

    def build(self, weights: Weights) -> BlockBody:
        config = BlockConfig.read(weights, self.kind)
        self.taps = tuple(dict.fromkeys(config.taps))
        return self._body(weights, config)

    @abstractmethod
    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody: ...

    def start(self, context: DraftContext) -> DraftState:
        return DraftState(context, self.model.new_cache())

    def commit(self, state: DraftState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        state.unseen.append(taps)

    def build_drafts(self, states: Sequence[DraftState], builders: Sequence[DraftBuilder]) -> None:
        model, config = self.model, self.model.config
        counts = [min(builder.limit, config.block_size - config.first_slot) for builder in builders]
        sizes = [n + config.first_slot if config.is_causal else config.block_size for n in counts]
        self._catch_up(states)
        caches = [state.cache for state in states]
        anchors = np.array([state.context.tokens[-1] for state in states])
        filled = model.fill(anchors, slots_of(sizes), *model.add_rows(caches, sizes))
        for cache in caches:
            cache.rollback()

        firsts = accumulate(sizes, initial=config.first_slot)
        drafted = [filled[first : first + n] for first, n in zip(firsts, counts, strict=False)]
        slots = mx.concatenate(drafted)
        logits = model.score(slots)
        mx.async_eval(logits)  # the device works while the choices are built
        for builder, rows in zip(builders, pairwise(accumulate(counts, initial=0)), strict=True):
            model.choose(slots[slice(*rows)], logits[slice(*rows)], builder)

    def _catch_up(self, states: Sequence[DraftState]) -> None:
        def write(arrays: list[mx.array], layout: Layout, caches: LayerCaches) -> None:
            self.model.remember(dict(zip(self.taps, arrays, strict=True)), layout, caches)

        behind = [state for state in states if state.unseen]
        # Every layer's keys come straight from a row's taps, so rows can be skipped.
        unseen = [self.model.take_unseen(state, skip=True) for state in behind]
        inputs = [[taps[tap] for tap in self.taps] for taps in unseen]
        self.model.prefill([state.cache for state in behind], inputs, write)
