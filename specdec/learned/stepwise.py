"""Drafting a token at a time from the target's hidden states, as MTP and EAGLE-3 do.

Row t pairs the target's state at position t with token t + 1, and predicts token t + 2. Rows past
the anchor have only the drafter's own state to go on, so they are dropped after every round.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from specdec.kernels import Layout
from specdec.kernels.gradients import Places
from specdec.learned.batch import Batch
from specdec.learned.builds import BuildsDrafts
from specdec.learned.cached import CachedModel, DraftState, LayerCaches
from specdec.learned.drafter import LearnedDrafter
from specdec.learned.drafts import DraftBuilder
from specdec.speculation import DraftContext
from specdec.target import Tap, Target
from specdec.target.network import PREFILL_CHUNK

FEW_ROWS = 8  # a pass of so few costs no more than one row, since it is bound by memory

Feed = tuple[mx.array, mx.array]  # some rows' tokens, and their states
Scorer = Callable[[mx.array, np.ndarray], mx.array]  # from states, and their rows of a batch


class StepModel(CachedModel, ABC):
    """Set `kernels`, `layers` and `head` in `__init__`, and write `read` and `step`."""

    # (hidden,): the RMS of the target's final state, which scales the regression loss.
    # None if the model does not predict that state.
    state_size: mx.array | None = None

    @abstractmethod
    def read(self, taps: Mapping[Tap, mx.array]) -> mx.array:
        """The states that rows start from."""

    def remember(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> None:
        """Caches rows whose predictions are not needed. Override it to do no more than that."""
        self.step(tokens, states, layout, caches)

    @abstractmethod
    def step(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> tuple[mx.array, mx.array]:
        """What the head scores, and the states for the next step."""

    def choose(
        self, state: DraftState, scored: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        """Adds a depth to one sequence's draft, from a row for each of its tips."""
        builder.add(state.head, logits)

    def scorer(self, batch: Batch) -> Scorer:
        """For training, what gives the logits that `choose` would draw from."""
        return lambda scored, rows: self.head(scored)


Model = TypeVar("Model", bound=StepModel)


class StepDrafter(BuildsDrafts, LearnedDrafter[Model]):
    """Set `taps`, and write a `build` that returns a `StepModel`. It then drafts and trains."""

    follows_text = True
    unroll = 4  # the steps of each draft in training
    regression = 0.5  # the weight of the loss on the predicted state, if there is a `state_size`

    def new_config(self, target: Target) -> dict[str, Any]:
        return {"recipe": {"depth": self.unroll, "regression": self.regression}}

    def start(self, context: DraftContext) -> DraftState:
        return self.model.new_state(context)

    def commit(self, state: DraftState, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        state.unseen.append(taps)

    def build_drafts(self, states: Sequence[DraftState], builders: Sequence[DraftBuilder]) -> None:
        model = self.model
        live = [(s, b, self.catch_up(s)) for s, b in zip(states, builders, strict=True)]
        while live:
            states, builders, feeds = zip(*live, strict=True)
            tokens, hidden = (mx.concatenate(list(parts)) for parts in zip(*feeds, strict=True))
            caches = [state.cache for state in states]
            counts = [len(fed_tokens) for fed_tokens, _ in feeds]
            parents = [builder.parents for builder in builders]
            scored, carried = model.step(tokens, hidden, *model.add_rows(caches, counts, parents))
            if not builders[0].depth:
                for cache in caches:
                    cache.commit()  # these rows came from the target, and the last is the anchor's
                if len(scored) > len(live):
                    last = mx.array([end - 1 for end in accumulate(counts)])
                    scored, carried, counts = scored[last], carried[last], [1] * len(live)
            each = (split_rows(x, counts) for x in (model.head(scored), scored))
            for state, builder, logits, x in zip(states, builders, *each, strict=True):
                model.choose(state, x, state.head.extend(logits, x), builder)
            added = zip(states, builders, split_rows(carried, counts), strict=True)
            live = [(s, b, (b.tips, b.carry(x))) for s, b, x in added if b.goes_on()]

    def loss(self, model: Model, batch: Batch) -> mx.array:
        """Unrolls a draft from every anchor on the model's own states. As in decoding, a draft only
        matters as far as it is right, so it stops at its first miss."""
        caches = [[layer] for layer in model.new_cache().layers]

        def places(rows: np.ndarray, fork: np.ndarray | None = None) -> Places:
            return Places(batch.sequence[rows], batch.position[rows] - 1, fork)

        def states_before(rows: np.ndarray) -> mx.array:
            return model.read({tap: batch.tap(tap, rows - 1) for tap in self.taps})

        rows = np.setdiff1d(np.flatnonzero((batch.position > 0) & (batch.room > 0)), batch.anchors)
        if len(rows):
            model.remember(mx.array(batch.tokens[rows]), states_before(rows), places(rows), caches)
        rows = batch.anchors
        fork = None  # the position at which each draft leaves its text
        losses = []
        carried, score = states_before(rows), model.scorer(batch)
        for _ in range(self.unroll):
            tokens = mx.array(batch.tokens[rows])
            scored, carried = model.step(tokens, carried, places(rows, fork), caches)
            logits = score(scored, rows)
            losses.append(self.row_losses(model, batch, scored, logits, rows))
            going = np.flatnonzero(batch.hits(logits, rows) & (batch.room[rows] > 1))
            if not len(going):
                break
            fork = (batch.position[rows] if fork is None else fork)[going]
            rows, carried = rows[going] + 1, carried[mx.array(going)]
        return mx.concatenate(losses).mean()

    def row_losses(
        self, model: Model, batch: Batch, scored: mx.array, logits: mx.array, rows: np.ndarray
    ) -> mx.array:
        """(rows,): `train.loss` of the logits, and the error of the states that gave them."""
        losses = batch.distil(logits, rows)
        if not self.regression or model.state_size is None:
            return losses
        error = (scored - batch.tap("final", rows)) * (1 / model.state_size)
        return losses + self.regression * mx.square(error).mean(axis=1)

    def catch_up(self, state: DraftState) -> Feed:
        """Drops the last draft's rows, and returns the few that go in the first step."""
        model, cache = self.model, state.cache
        cache.rollback()
        state.head.catch_up()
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


def split_rows(x: mx.array, counts: Sequence[int]) -> list[mx.array]:
    """A pass's rows, by sequence."""
    return [x] if len(counts) == 1 else list(mx.split(x, list(accumulate(counts[:-1]))))
