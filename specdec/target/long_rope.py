"""longrope, whose frequencies depend on the sequence's length.

Each row gets the logits of a fresh pass over the tokens up to it, whatever shares its pass. So the
first `switch` positions have the short factors. Any later one has the long factors, also for the
tokens before it, which go through the model again into a second cache.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self, cast

import mlx.core as mx

from specdec.kernels import LayerCache, Span
from specdec.target.network import (
    Network,
    Packed,
    Result,
    Share,
    Wrapper,
    by_sequence,
    depths,
    feed,
    shares,
)


class LongRopeCache:
    is_trimmable = False

    def __init__(self, network: "LongRopeNetwork") -> None:
        self._network, self._length = network, 0
        self.sides = {False: network.sides[False].new_caches()}  # by whether the factors are long
        self._committed: list[mx.array] = []  # tokens, kept until the long side has them
        self._pending = mx.zeros(0, mx.int32)

    @property
    def state(self) -> list[Any]:
        return [layer.state for side in self.sides.values() for layer in side]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for side in self.sides.values() for layer in side)

    def prepare(self, tokens: mx.array, span: Span) -> None:
        """Call it before a pass. Builds the long side's cache once a row reaches the switch."""
        if True not in self.sides:
            earlier = len(span.parents) - span.rows
            self._pending = mx.concatenate([self._pending[:earlier], tokens])
            if span.committed + max(depths(span)) >= self._network.switch:
                self.sides[True] = self._replay(span.parents[:earlier])

    def keep(self, committed: int, path: list[int]) -> None:
        self._length += len(path)
        if self._length > self._network.switch:
            self.sides.pop(False, None)
        for side in self.sides.values():
            for layer in side:
                layer.keep(committed, path)
        if path and True not in self.sides:
            self._committed.append(self._pending[mx.array(path)])

    def fill(self, length: int) -> None:
        self._length = length
        is_long = length >= self._network.switch
        self.sides = {is_long: self._network.sides[is_long].new_caches()}
        for layer in self.sides[is_long]:
            layer.fill(length)
        self._committed = [] if is_long else [mx.zeros(length, mx.int32)]

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)
        forked.sides = {key: [c.fork(length) for c in side] for key, side in self.sides.items()}
        forked._committed = list(self._committed)
        return forked

    def _replay(self, pending_parents: list[int]) -> list[LayerCache]:
        network = self._network.sides[True]
        layers = network.new_caches()
        tokens = mx.concatenate([mx.zeros(0, mx.int32), *self._committed])
        feed(network, tokens, layers)
        if rows := len(pending_parents):
            span = Span(len(tokens), pending_parents, rows)
            network(Share(self._pending[:rows], span, layers).alone())
        self._committed = []
        return layers


class LongRopeNetwork(Wrapper):
    """`short` and `long` are the same model with each set of factors."""

    takes_embeddings = False

    def __init__(self, short: Network, long: Network, switch: int) -> None:
        super().__init__(short)
        self.sides, self.switch = {False: short, True: long}, switch

    def new_caches(self) -> list[LayerCache]:
        return [LongRopeCache(self)]

    def with_layers(self, kept: Sequence[int]) -> Network:
        short, long = (side.with_layers(kept) for side in self.sides.values())
        return LongRopeNetwork(short, long, self.switch)

    def __call__(self, batch: Packed) -> Result:
        caches = [cast(LongRopeCache, cache) for (cache,) in batch.caches]
        for cache, share in zip(caches, shares(batch), strict=True):
            cache.prepare(share.tokens, share.span)
        used = {is_long for cache in caches for is_long in cache.sides}
        if len(used) > 1:
            return by_sequence(self._at_the_switch, batch)
        (is_long,) = used
        return self.sides[is_long](batch._replace(caches=[c.sides[is_long] for c in caches]))

    def _at_the_switch(self, share: Share) -> Result:
        """Runs the rows with both sets of factors, and picks each row's result by its position."""
        span, sides = share.span, share.caches[0].sides.items()
        found = [self.sides[key](share._replace(caches=layers).alone()) for key, layers in sides]
        is_long = span.committed + mx.array(depths(span)[-span.rows :])[:, None] >= self.switch
        (short_logits, short), (long_logits, long) = found[0], found[-1]
        logits = mx.where(is_long[span.rows - share.scored :], long_logits, short_logits)
        return logits, {tap: mx.where(is_long, long[tap], short[tap]) for tap in share.taps}
