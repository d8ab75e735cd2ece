"""Our attention's cache, in the place of one of mlx-lm's."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx

from specdec.kernels import Attention, Kernels, Span


class PagedCache:
    """A model may ask it for its offset and a mask. One that reads its keys gets an error."""

    def __init__(self, replaced: Any, kernels: Kernels, attention: Attention) -> None:
        self._replaced, self._kernels, self.attention = replaced, kernels, attention
        self.pages = attention.new_cache()
        self.offset = self._committed = 0

    @classmethod
    def replace(cls, cache: Any, kernels: Kernels, attention: Attention) -> None:
        """Turns an empty cache into one of these, in place, since the model's lists hold it."""
        made = cls(copy.copy(cache), kernels, attention)
        cache.__class__, cache.__dict__ = cls, vars(made)

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        """A model makes one mask for many layers, and some of those may not be programs."""
        self._replaced.offset = self.offset
        return self._replaced.make_mask(*args, **kwargs)

    def run(self, program: Any, inputs: Sequence[mx.array]) -> mx.array:
        rows = inputs[0].shape[-2]
        self.offset += rows
        span = Span.chain(self._committed, self.offset - self._committed)._replace(rows=rows)
        return program(inputs, self._kernels.layout([span]), self.pages)

    def keep(self, rows: int) -> None:
        """Commits the first so many pending rows, and drops the rest."""
        self.pages.keep(self._committed, list(range(rows)))
        self.offset = self._committed = self._committed + rows

    def fill(self, length: int) -> None:
        self.pages = self.attention.new_cache()
        self.pages.fill(length)
        self.offset = self._committed = length

    def fork(self, length: int) -> Self:
        forked = copy.copy(self)
        forked._replaced, forked.pages = copy.copy(self._replaced), self.pages.fork(length)
        forked.offset = forked._committed = length
        return forked
