"""A drafter's own attention cache: making it, opening passes on it, and catching it up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import mlx.core as mx

from specdec.kernels import Kernels, LayerCache, Layout
from specdec.learned.head import Head
from specdec.learned.layers import SelfAttention
from specdec.speculation import DraftContext
from specdec.target import Cache, Tap
from specdec.target.network import PREFILL_CHUNK

LayerCaches = list[list[LayerCache]]  # for each layer, the cache of each sequence in a pass


@dataclass
class DraftState:
    """What `start` returns, for a drafter with a `CachedModel`."""

    context: DraftContext
    cache: Cache
    unseen: list[Mapping[Tap, mx.array]] = field(default_factory=list)  # `commit` appends its taps
    head: Head = field(init=False, repr=False, compare=False)  # if it is from `new_state`


class AttentionLayer(Protocol):
    @property
    def attention(self) -> SelfAttention: ...


class CachedModel:
    """The base of a drafter's model that has attention. Set these in `__init__`."""

    kernels: Kernels
    layers: Sequence[AttentionLayer]
    head: Head  # only `new_state` needs it

    def new_state(self, context: DraftContext) -> DraftState:
        state = DraftState(context, self.new_cache())
        state.head = self.head.for_sequence(context)
        return state

    def new_cache(self) -> Cache:
        return Cache([layer.attention.attend.new_cache() for layer in self.layers])

    def add_rows(
        self,
        caches: Sequence[Cache],
        counts: Sequence[int],
        parents: Sequence[Sequence[int] | None] = (),
    ) -> tuple[Layout, LayerCaches]:
        """Adds pending rows to each cache, which every layer must then be run on, once.

        `parents` are as for `Rows`. By default each sequence's rows form a chain.
        """
        spans = list(map(Cache.span, caches, counts, parents or [None] * len(caches)))
        for cache, span in zip(caches, spans, strict=True):
            cache.extend(span)
        by_layer = zip(*(cache.layers for cache in caches), strict=True)
        return self.kernels.layout(spans), [list(layer) for layer in by_layer]

    def take_unseen(self, state: DraftState, skip: bool = False) -> dict[Tap, mx.array]:
        """Empties `state.unseen` into one (rows, hidden) array for each tap.

        `skip` leaves out the rows of a prompt that lie behind every layer's window, and moves the
        cache past them. That is right only if no row's keys and values depend on another row.
        """
        unseen, state.unseen = state.unseen, []
        if not unseen:
            return {}
        taps = {tap: mx.concatenate([committed[tap] for committed in unseen]) for tap in unseen[0]}
        if not skip or state.cache.length:
            return taps
        windows = [layer.attention.window for layer in self.layers]
        skipped = max(map(len, taps.values()), default=0) - max(windows)
        if not all(windows) or skipped <= 0:
            return taps
        state.cache.fill(skipped)
        return {tap: rows[state.cache.length :] for tap, rows in taps.items()}

    def prefill(
        self,
        caches: Sequence[Cache],
        inputs: Sequence[Sequence[mx.array]],
        write: Callable[[list[mx.array], Layout, LayerCaches], None],
    ) -> None:
        """Commits any number of rows to each cache, a chunk at a time, and does not wait for them.

        `inputs` has some arrays for each cache, with a row for each token. `write` gets a chunk of
        each, with the sequences end to end, and must put those rows in every layer's cache.
        """
        behind = [
            (cache, arrays) for cache, arrays in zip(caches, inputs, strict=True) if len(arrays[0])
        ]
        while behind:
            caches, inputs = zip(*behind, strict=True)
            chunks = [list(map(_first_chunk, arrays)) for arrays in inputs]
            packed = [mx.concatenate(list(parts)) for parts in zip(*chunks, strict=True)]
            write(packed, *self.add_rows(caches, [len(chunk[0]) for chunk in chunks]))
            for cache in caches:
                cache.commit()
            mx.async_eval([cache.state for cache in caches])
            behind = [
                (cache, [x[PREFILL_CHUNK:] for x in arrays])
                for cache, arrays in behind
                if len(arrays[0]) > PREFILL_CHUNK
            ]


def _first_chunk(x: mx.array) -> mx.array:
    return x[:PREFILL_CHUNK] if len(x) > PREFILL_CHUNK else x  # most rounds need no slice
