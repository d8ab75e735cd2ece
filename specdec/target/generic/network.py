"""Runs mlx-lm's own model, one sequence at a time."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, cast

import mlx.core as mx
import mlx.nn as nn

from specdec.checkpoints.rotary import LongRotary
from specdec.errors import SpecdecError
from specdec.kernels import Attention, LayerCache, Projection
from specdec.kernels.native import NativeKernels
from specdec.target.families import Builder
from specdec.target.generic.cache import GenericCache
from specdec.target.generic.modules import (
    Embedding,
    Experts,
    Linear,
    after_each_call,
    swap_matrices,
)
from specdec.target.generic.paged import PagedCache
from specdec.target.generic.programs import Programs
from specdec.target.long_rope import LongRopeNetwork
from specdec.target.network import (
    PREFILL_CHUNK,
    Network,
    Packed,
    Result,
    Share,
    Tap,
    by_sequence,
    joined,
)


class Observer:
    """Collects one call's hidden states, and lets the head score only the rows that are wanted."""

    def __init__(self) -> None:
        self.states: dict[Tap, mx.array] = {}
        self.scored = 1

    def after_layer(self, index: int, x: mx.array, result: Any) -> None:
        if index == 0:
            self.states[-1] = x
        self.states[index] = result[0] if isinstance(result, tuple) else result

    def before_head(self, x: mx.array) -> mx.array:
        self.states["final"] = x
        return x[..., -self.scored :, :]


class GenericNetwork:
    tuned, path = False, "generic path"
    packs = takes_trees = takes_embeddings = False

    def __init__(self, model: nn.Module, builder: Builder) -> None:
        self.kernels, self._model, self._observer = builder.kernels, model, Observer()
        self._long_ropes: list[LongRotary] = []
        self._attentions: dict[int, Attention] = {}
        self._is_long = self._in_turn = False
        self.new_caches()  # refuses a cache that we do not know, before the slow part
        self.nbytes = swap_matrices(model, builder)
        self.depth = len(model.layers)
        self.has_experts = any(isinstance(module, Experts) for module in model.modules())
        self.vocab_size = self._new_cache().feed(mx.array([0])).shape[-1]
        inside = {id(module) for layer in model.layers for module in layer.modules()}
        self._tables: list[Linear] = []  # the embedding, and the head unless they are tied
        for module in model.modules():
            is_head = isinstance(module, Linear) and module.outputs == self.vocab_size
            if is_head and id(module) not in inside:
                module.before = self._observer.before_head
                self._tables.append(module)

        if self.kernels.native:
            self._use_programs(builder.half_cache)
        self._long_ropes = [m for m in self._model.modules() if isinstance(m, LongRotary)]
        for index, layer in enumerate(self._model.layers):
            after_each_call(layer, partial(self._observer.after_layer, index))
        self._check_rollback()
        self.exact = self.kernels.native and self._rows_are_independent()
        self._in_turn = self.kernels.native and not self.exact
        self.hidden_size = self._observer.states[self.depth - 1].shape[-1]
        self._observer.states = {}

    @property
    def embedding(self) -> Projection:
        return self._table([table for table in self._tables if isinstance(table, Embedding)])

    @property
    def head(self) -> Projection:
        untied = [table for table in self._tables if not isinstance(table, Embedding)]
        return self._table(untied) if untied else self.embedding

    def new_caches(self) -> list[LayerCache]:
        return [self._new_cache()]

    def with_both_ropes(self) -> Network:
        """For a longrope model, a network that switches between its two RoPEs. Else `self`."""
        if not self._long_ropes:
            return self
        long = copy.copy(self)
        long._is_long = True
        return LongRopeNetwork(self, long, self._long_ropes[0].switch)

    def with_layers(self, kept: Sequence[int]) -> NoReturn:
        raise SpecdecError(
            "This architecture takes the generic path, which cannot leave layers out. "
            "docs/targets.md lists the families that can."
        )

    def __call__(self, batch: Packed) -> Result:
        return by_sequence(self._run, batch)

    def _use_programs(self, half_cache: bool) -> None:
        """Traces the model, in a pass that is never evaluated."""
        model, programs = self._model, Programs(cast(NativeKernels, self.kernels), half_cache)
        self._model = programs.rebuild(model)
        cache = self._new_cache()
        programs.offer(cache.leaves)
        try:
            cache.feed(mx.array([0, 1]))
        except AttributeError:  # it reads a layer's keys from outside it, so they stay mlx-lm's
            self._model = programs.rebuild(model)
        else:
            paged = [(i, x) for i, x in enumerate(cache.leaves) if isinstance(x, PagedCache)]
            self._attentions = {index: leaf.attention for index, leaf in paged}

    def _run(self, share: Share) -> Result:
        if not (self._in_turn and 1 < share.scored < PREFILL_CHUNK):
            return self._pass(share)
        # A draft goes a row at a time, as plain decoding does. A prompt's passes score one row.
        steps = [share._replace(tokens=token, scored=1) for token in share.tokens[:, None]]
        logits, states = joined(list(map(self._pass, steps)))
        return logits[-share.scored :], states

    def _pass(self, share: Share) -> Result:
        tokens, _, (cache,), scored, taps = share
        self._observer.scored = max(scored, 1)
        rows = cache.feed(tokens)
        states = {tap: self._tap(tap, len(tokens)) for tap in taps}
        self._observer.states = {}
        return rows[-scored:] if scored else mx.zeros((0, self.vocab_size), rows.dtype), states

    def _table(self, found: list[Linear]) -> Projection:
        found = [table for table in found if table.weight.shape[1] == self.hidden_size]
        if len(found) != 1:
            raise SpecdecError(
                "This architecture has no single embedding and head for a drafter to share. "
                "Use drafter=model or drafter=ngram."
            )
        return found[0].projection

    def _new_cache(self) -> GenericCache:
        model, long_ropes, is_long = self._model, self._long_ropes, self._is_long
        kernels = self.kernels

        def run(tokens: mx.array, cache: list[Any]) -> mx.array:
            for rope in long_ropes:
                rope.is_long = is_long
            logits = model(tokens[None], cache=cache)[0]
            if kernels.native:
                cast(NativeKernels, kernels).lower([logits])
            return logits

        return GenericCache(model, run, kernels, self._attentions, self._in_turn)

    def _tap(self, tap: Tap, rows: int) -> mx.array:
        state = self._observer.states.get(tap)
        if state is None or state.shape[:-1] not in ((1, rows), (rows,)):
            raise SpecdecError(f"This architecture has no single hidden state for the tap {tap!r}.")
        return state.reshape(rows, -1)

    def _try(self, tokens: list[int], cache: GenericCache, kept: int = 1) -> mx.array:
        logits = cache.feed(mx.array(tokens))
        cache.keep(0, list(range(kept)))
        return logits.astype(mx.float32)

    def _check_rollback(self) -> None:
        """Checks that rejected rows leave no trace. They would if the model kept state outside its
        caches, or let a row see later ones."""

        def after_rejecting(draft: list[int]) -> mx.array:
            cache = self._new_cache()
            self._try([0], cache)
            self._try([1, *draft], cache)
            return self._try([0], cache)

        first, second = after_rejecting([2, 2]), after_rejecting([3, 1])
        if not mx.abs(first - second).max() <= 0.05 * mx.std(first):
            raise SpecdecError("rejected tokens leave a trace after its cache is rolled back")

    def _rows_are_independent(self) -> bool:
        """Whether a wide pass gives the very bits of single steps. Our kernels see to that, unless
        the model's code takes another branch for one row."""
        stepped, wide, tokens = self._new_cache(), self._new_cache(), [3, 1, 2, 0]
        steps = [self._try([token], stepped) for token in tokens]
        self._try(tokens[:1], wide)
        return bool(mx.array_equal(self._try(tokens[1:], wide)[-1], steps[-1][0], equal_nan=True))
