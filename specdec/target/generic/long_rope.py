"""The cache of a longrope model, whose frequencies depend on the sequence's length."""

import copy
from collections.abc import Callable
from typing import Any, Self

import mlx.core as mx

from specdec.target.generic.cache import GenericCache

REPLAY_CHUNK = 256


class LongRopeCache:
    """Gives each row the logits of a fresh pass over the tokens up to it, whatever shares its pass.

    So the first `switch` rows have the short factors. Any later row has the long ones, also for
    the tokens before it, which go through the model again into a second cache.
    """

    is_trimmable = False

    def __init__(self, new_cache: Callable[[bool], GenericCache], switch: int) -> None:
        self._new_cache, self._switch, self._length = new_cache, switch, 0
        self._caches = {False: new_cache(False)}  # by whether they have the long factors
        self._committed: list[mx.array] = []  # kept until the long cache has them
        self._pending: list[mx.array] = []

    @property
    def state(self) -> list[Any]:
        return [cache.state for cache in self._caches.values()]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches.values())

    def feed(self, tokens: mx.array) -> mx.array:
        """The rows must all lie on one side of the switch."""
        is_long = self._length + sum(map(len, self._pending)) >= self._switch
        if is_long and True not in self._caches:
            self._caches[True] = self._replay()
        elif not is_long and True in self._caches:  # a draft that crossed the switch was rejected
            self._caches[True].feed(tokens)
        self._pending.append(tokens)
        return self._caches[is_long].feed(tokens)

    def keep(self, committed: int, path: list[int]) -> None:
        self._length += len(path)
        if self._length > self._switch:
            self._caches.pop(False, None)
        for cache in self._caches.values():
            cache.keep(committed, path)
        if path and True not in self._caches:
            self._committed.append(mx.concatenate(self._pending)[: len(path)])
        self._pending = []

    def fill(self, length: int) -> None:
        is_long = length >= self._switch
        self._caches, self._length = {is_long: self._new_cache(is_long)}, length
        self._caches[is_long].fill(length)
        self._committed = [] if is_long else [mx.zeros(length, mx.int32)]

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)
        forked._caches = {is_long: cache.fork(length) for is_long, cache in self._caches.items()}
        forked._committed, forked._pending = list(self._committed), []
        return forked

    def _replay(self) -> GenericCache:
        cache = self._new_cache(True)
        tokens = mx.concatenate([mx.zeros(0, mx.int32), *self._committed])
        for start in range(0, len(tokens), REPLAY_CHUNK):
            chunk = tokens[start : start + REPLAY_CHUNK]
            cache.feed(chunk)
            cache.keep(start, list(range(len(chunk))))
            mx.async_eval(cache.state)
        for chunk in self._pending:
            cache.feed(chunk)
        self._committed = []
        return cache
