"""Rolls mlx-lm's caches back. Their `trim` does nothing for a full window or recurrent state."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import cache as caches

from specdec.errors import SpecdecError


class Recording:
    """Records the pending keys and values, so that a rollback can write the kept ones again."""

    given: tuple[tuple[mx.array, mx.array], ...] = ()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        self.given += ((keys, values),)
        # New handles, since the cache later writes in place through the ones that it is given.
        return super().update_and_fetch(mx.array(keys), mx.array(values))  # type: ignore[misc]


class RotatingCache(Recording, caches.RotatingKVCache):
    pass


class ChunkedCache(Recording, caches.ChunkedKVCache):
    pass


RECORDING = {caches.RotatingKVCache: RotatingCache, caches.ChunkedKVCache: ChunkedCache}
KNOWN = (caches.KVCache, caches.ArraysCache, *RECORDING)


class GenericCache:
    """All the layers' caches for one sequence.

    A plain KV cache is trimmed. A window is restored, and given the kept keys and values again.
    mlx-lm's recurrent layers offer no way to replay, so if there is one, every cache is restored
    and the kept tokens go through the model a second time.
    """

    def __init__(self, model: nn.Module, run: Callable[[mx.array, list[Any]], mx.array]) -> None:
        self._layers, self._run = caches.make_prompt_cache(model), run
        self._leaves = list(_leaves(self._layers))
        for leaf in self._leaves:
            if type(leaf) not in KNOWN:
                raise SpecdecError(f"its cache, {type(leaf).__name__}, cannot be rolled back")
            leaf.__class__ = RECORDING.get(type(leaf), type(leaf))
        self._recurrent = any(isinstance(leaf, caches.ArraysCache) for leaf in self._leaves)
        self._pending: list[mx.array] = []
        self._snapshots: list[Any] = []

    @property
    def state(self) -> list[Any]:
        return [leaf.state for leaf in self._leaves]

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self._leaves)

    @property
    def is_trimmable(self) -> bool:
        return all(type(leaf) is caches.KVCache for leaf in self._leaves)

    def feed(self, tokens: mx.array) -> mx.array:
        if not self._pending:
            self._snapshots = list(map(_snapshot, self._leaves))
        self._pending.append(tokens)
        return self._run(tokens, self._layers)

    def keep(self, committed: int, path: list[int]) -> None:
        if len(path) < sum(map(len, self._pending)):
            kept = 0 if self._recurrent else len(path)
            for leaf, snapshot in zip(self._leaves, self._snapshots, strict=True):
                _roll_back(leaf, snapshot, kept)
            if self._recurrent and path:
                self._run(mx.concatenate(self._pending)[: len(path)], self._layers)
        self._pending, self._snapshots = [], []
        for leaf in self._leaves:
            vars(leaf).pop("given", None)

    def fill(self, length: int) -> None:
        """Runs one token to learn the shapes, and writes zeros for the rest."""
        self._run(mx.zeros(1, mx.int32), self._layers)
        for leaf in self._leaves:
            if length > 1 and getattr(leaf, "keys", None) is not None:
                shapes = [(*a.shape[:2], length - 1, a.shape[3]) for a in (leaf.keys, leaf.values)]
                leaf.update_and_fetch(*(mx.zeros(shape, leaf.keys.dtype) for shape in shapes))
        self.keep(length, [])

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)
        forked._layers = copy.deepcopy(self._layers)  # new handles, on the same buffers
        forked._leaves = list(_leaves(forked._layers))
        forked._pending, forked._snapshots = [], []
        if self.is_trimmable:
            for leaf in forked._leaves:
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
