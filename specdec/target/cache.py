"""A sequence's cache. All commit and rollback goes through here."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from specdec.chat.media import Media
from specdec.kernels import LayerCache, Span
from specdec.target.network import depths


class Cache:
    """`length` committed tokens, then pending rows.

    Each pass adds pending rows, which may form a tree. `commit` keeps one path and drops the rest.
    """

    def __init__(self, layers: list[LayerCache]) -> None:
        self.layers = layers
        self.length = 0
        self.media: Media | None = None  # the images of the prompt that it is for
        self._parents: list[int] = []

    @property
    def pending(self) -> int:
        return len(self._parents)

    @property
    def state(self) -> list[Any]:
        """Evaluating this runs every pass so far."""
        return [layer.state for layer in self.layers]

    @property
    def nbytes(self) -> int:
        """Memory that it shares with a fork counts in full for each."""
        return sum(layer.nbytes for layer in self.layers)

    @property
    def is_trimmable(self) -> bool:
        """Whether it forks at any length. Windows and recurrent layers keep only the present."""
        return all(layer.is_trimmable for layer in self.layers)

    def span(self, rows: int, parents: Sequence[int] | None) -> Span:
        """What the cache would hold with `rows` more rows. `extend` makes it so."""
        first = self.pending
        if parents is None:
            parents = range(first - 1, first + rows - 1)
        elif len(parents) != rows or not all(-1 <= p < first + i for i, p in enumerate(parents)):
            raise ValueError("Each row needs a parent: an earlier pending row, or -1.")
        span = Span(self.length, [*self._parents, *parents], rows)
        if self.media is None:
            return span
        positions = (self.length + depth for depth in depths(span)[first:])
        return span._replace(rope_positions=self.media.rope_positions(positions))

    def extend(self, span: Span) -> None:
        self._parents = span.parents

    def commit(self, keep: int | Sequence[int] | None = None) -> None:
        """Keeps the first `keep` pending rows, or the listed ones, or by default all."""
        keep = self.pending if keep is None else keep
        if isinstance(keep, int) and keep < 0:
            raise ValueError(f"Cannot keep {keep} rows: committed tokens cannot be rolled back.")
        path = list(range(keep) if isinstance(keep, int) else keep)
        for parent, row in zip([-1, *path], path, strict=False):
            if not 0 <= row < self.pending or self._parents[row] != parent:
                raise ValueError(
                    f"Rows {path} are no path through the {self.pending} pending rows."
                )
        if self.pending:
            for layer in self.layers:
                layer.keep(self.length, path)
        self.length += len(path)
        self._parents = []

    def rollback(self) -> None:
        """Drops every pending row."""
        self.commit(0)

    def fork(self, length: int | None = None) -> "Cache":
        """An independent cache of the first `length` tokens, by default all. Waits for `state`."""
        length = self.length if length is None else length
        if self.pending:
            raise ValueError("A cache with pending rows cannot fork. Commit or roll back first.")
        if not 0 <= length <= self.length:
            raise ValueError(f"A cache of {self.length} tokens cannot fork at {length}.")
        if length < self.length and not self.is_trimmable:
            raise ValueError(
                "A cache with a sliding window, a recurrent layer or longrope forks only at its "
                f"own length, {self.length}, not at {length}."
            )
        mx.eval(self.state)
        forked = Cache([layer.fork(length) for layer in self.layers])
        forked.length, forked.media = length, self.media
        return forked

    def fill(self, length: int) -> None:
        """Puts `length` tokens of zeros in an empty cache: to time a pass, or to skip rows."""
        if self.length or self.pending:
            raise ValueError("Only an empty cache can be filled.")
        for layer in self.layers:
            layer.fill(length)
        self.length = length
