"""Rolls mlx-lm's caches back. Their `trim` does nothing for a full window or recurrent state."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import cache as caches
from mlx_lm.models.base import create_causal_mask

from specdec.errors import SpecdecError
from specdec.kernels import Attention, Kernels
from specdec.target.generic.paged import PagedCache


class Recording:
    """Records the pending keys and values, so that a rollback can write the kept ones again."""

    given: tuple[tuple[mx.array, mx.array], ...] = ()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        self.given += ((keys, values),)
        # New handles, since the cache later writes in place through the ones that it is given.
        return super().update_and_fetch(mx.array(keys), mx.array(values))  # type: ignore[misc]


class RotatingCache(Recording, caches.RotatingKVCache):
    pass


class OrderedCache(RotatingCache):
    """A window that is no ring, so that a step sums its keys in the order that a wide pass does."""

    _update_in_place = caches.RotatingKVCache._update_concat

    def make_mask(self, N: int, window_size: int | None = None, return_array: bool = False) -> Any:
        if window_size is None or window_size >= self.max_size:
            return super().make_mask(N, window_size, return_array)
        return create_causal_mask(N, min(self.max_size - 1, self.offset), window_size)


class ChunkedCache(Recording, caches.ChunkedKVCache):
    pass


RECORDING = {caches.RotatingKVCache: RotatingCache, caches.ChunkedKVCache: ChunkedCache}
KNOWN = (caches.KVCache, caches.ArraysCache, *RECORDING)


class GenericCache:
    """All the layers' caches for one sequence.

    Our own caches and a plain KV cache are trimmed. A window is restored, and given the kept keys
    and values again. mlx-lm's recurrent layers offer no way to replay, so if there is one, every
    cache is restored and the kept tokens go through the model a second time.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[mx.array, list[Any]], mx.array],
        kernels: Kernels,
        attentions: Mapping[int, Attention],  # by leaf: these get a `PagedCache`
        in_turn: bool,  # whether kept tokens go through the model again one at a time
    ) -> None:
        self._layers, self._run, self._in_turn = caches.make_prompt_cache(model), run, in_turn
        classes = RECORDING | ({caches.RotatingKVCache: OrderedCache} if kernels.native else {})
        for index, leaf in enumerate(self.leaves):
            if type(leaf) not in KNOWN:
                raise SpecdecError(f"its cache, {type(leaf).__name__}, cannot be rolled back")
            leaf.__class__ = classes.get(type(leaf), type(leaf))
            if index in attentions:
                PagedCache.replace(leaf, kernels, attentions[index])
        self._sort_leaves()
        self._recurrent = any(isinstance(leaf, caches.ArraysCache) for leaf in self._stock)

    def _sort_leaves(self) -> None:
        self._paged = [leaf for leaf in self.leaves if isinstance(leaf, PagedCache)]
        self._stock = [leaf for leaf in self.leaves if not isinstance(leaf, PagedCache)]
        self._pending: list[mx.array] = []
        self._snapshots: list[Any] = []

    @property
    def leaves(self) -> list[Any]:
        return list(_leaves(self._layers))

    @property
    def state(self) -> list[Any]:
        return [cache.state for cache in (*self._stock, *(leaf.pages for leaf in self._paged))]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in (*self._stock, *(leaf.pages for leaf in self._paged)))

    @property
    def is_trimmable(self) -> bool:
        is_plain = all(type(leaf) is caches.KVCache for leaf in self._stock)
        return is_plain and all(leaf.pages.is_trimmable for leaf in self._paged)

    def feed(self, tokens: mx.array) -> mx.array:
        if not self._pending:
            self._snapshots = list(map(_snapshot, self._stock))
        self._pending.append(tokens)
        return self._run(tokens, self._layers)

    def keep(self, committed: int, path: list[int]) -> None:
        if len(path) < sum(map(len, self._pending)):
            kept = 0 if self._recurrent else len(path)
            for leaf, snapshot in zip(self._stock, self._snapshots, strict=True):
                _roll_back(leaf, snapshot, kept)
            if self._recurrent and path:
                self._replay(mx.concatenate(self._pending)[: len(path)])
        self._pending, self._snapshots = [], []
        for leaf in self._paged:
            leaf.keep(len(path))
        for leaf in self._stock:
            vars(leaf).pop("given", None)

    def _replay(self, tokens: mx.array) -> None:
        for leaf in self._paged:
            leaf.keep(0)
        for part in tokens[:, None] if self._in_turn else [tokens]:
            self._run(part, self._layers)

    def fill(self, length: int) -> None:
        """Runs one token to learn the shapes, and writes zeros for the rest."""
        self._run(mx.zeros(1, mx.int32), self._layers)
        for leaf in self._paged:
            leaf.fill(length)
        for leaf in self._stock:
            if length > 1 and getattr(leaf, "keys", None) is not None:
                shapes = [(*a.shape[:2], length - 1, a.shape[3]) for a in (leaf.keys, leaf.values)]
                leaf.update_and_fetch(*(mx.zeros(shape, leaf.keys.dtype) for shape in shapes))
        self.keep(length, [])

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)
        copies = {id(leaf): leaf.fork(length) for leaf in self._paged}
        forked._layers = copy.deepcopy(self._layers, copies)  # new handles, on the same buffers
        forked._sort_leaves()
        if self.is_trimmable:
            for leaf in forked._stock:
                leaf.trim(max(0, leaf.offset - length))
        return forked


def _leaves(layers: Any) -> Iterator[Any]:
    for cache in layers:
        if type(cache) is caches.CacheList:
            yield from _leaves(cache.caches)
        elif cache is not None:
            yield cache


def _snapshot(leaf: Any) -> Any:
    if type(leaf) is caches.KVCache:
        return leaf.offset
    return tree_map(lambda x: mx.array(x) if isinstance(x, mx.array) else x, dict(vars(leaf)))


def _roll_back(leaf: Any, snapshot: Any, kept: int) -> None:
    """Leaves `kept` of the rows that came after the snapshot."""
    if type(leaf) is caches.KVCache:
        leaf.trim(max(0, leaf.offset - snapshot - kept))
        return
    given = getattr(leaf, "given", ())
    leaf.__dict__ = snapshot
    if kept and given:
        keys, values = (mx.concatenate(list(part), axis=2) for part in zip(*given, strict=True))
        leaf.update_and_fetch(keys[:, :, :kept], values[:, :, :kept])
