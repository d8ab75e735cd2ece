"""A sequence's cache. All commit and rollback goes through here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike

from specdec.chat.media import Media
from specdec.errors import SpecdecError, check_integer
from specdec.kernels import KeyCache, LayerCache, Span
from specdec.target.network import depths

MAX_TRACKED = 2**16  # the limit on a chunk's positions, and on tokens


class Cache:
    """`length` committed tokens, then pending rows.

    Each pass adds pending rows, which may form a tree. `commit` keeps one path and drops the rest.
    """

    def __init__(self, layers: list[LayerCache]) -> None:
        self.layers = layers
        self.length = 0
        self.media: Media | None = None  # the images of the prompt that it is for
        self._parents: list[int] = []
        self._in_view = self._is_tracked = False

    @property
    def pending(self) -> int:
        """How many rows have been run, but are neither committed nor dropped yet."""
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

    @property
    def kv_heads(self) -> list[int]:
        """A count for each layer that keeps keys. If it is empty, the cache has no `view`."""
        return [layer.kv_heads for layer in self._key_layers]

    @property
    def _key_layers(self) -> list[KeyCache]:
        return [cast(KeyCache, layer) for layer in self.layers if hasattr(layer, "set_view")]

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
        if path and self._in_view:
            raise ValueError("Rows that saw only a view cannot be committed. Feed them again.")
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

    @contextmanager
    def view(self, positions: ArrayLike | Sequence[ArrayLike]) -> Iterator[None]:
        """In the block, a row sees only those committed tokens, and its own pending ancestors.

        No key or value is copied. The rows are dropped at the end, so the cache is as it was.

        Args:
            positions: (count,) for every layer. Or an entry for each layer of `kv_heads`, which is
                (count,), or (KV heads, count) for each head to see its own.
        """
        layers = self._layers_to_view()
        if self.pending or self._in_view:
            raise ValueError("A view needs a cache with no pending rows, and no other view.")
        entries = list(cast(Sequence[ArrayLike], positions))
        if not entries or not np.ndim(entries[0]):
            entries = [np.asarray(positions)] * len(layers)
        if len(entries) != len(layers):
            raise ValueError(f"Give positions for {len(layers)} layers, not {len(entries)}.")
        try:
            self._in_view = True
            for layer, entry in zip(layers, entries, strict=True):
                layer.set_view(_visible(np.asarray(entry), layer.kv_heads, self.length))
            yield
        finally:
            self.rollback()
            self._in_view = False
            for layer in layers:
                layer.set_view(None)

    def track_attention(self, chunk: int = 32, tokens: int = 1) -> None:
        """From now on, notes where the last `tokens` committed tokens attended, for `attention`.

        It changes no result. A fork is not tracked.
        """
        check_integer("chunk", chunk, 1, MAX_TRACKED)
        check_integer("tokens", tokens, 1, MAX_TRACKED)
        for layer in self._layers_to_view():
            layer.track_attention(chunk, tokens)
        self._is_tracked = True

    def attention(self) -> list[mx.array]:
        """For each layer of `kv_heads`, (KV heads, chunks): the weight on each chunk of positions.

        It is the mean over the tracked tokens and each KV head's queries, or 0 if there are none.
        It waits for the passes so far.
        """
        if not self._is_tracked:
            raise ValueError("Call track_attention before the passes whose attention you want.")
        weights = [layer.attention(self.length) for layer in self._key_layers]
        mx.eval(weights)  # left lazy, they would make the next pass copy a stock cache
        return weights

    def _layers_to_view(self) -> list[KeyCache]:
        if not (layers := self._key_layers):
            raise SpecdecError(
                "This target's keys cannot be viewed. Use a tuned family that has attention and no "
                "longrope."
            )
        return layers


def _visible(positions: np.ndarray, heads: int, length: int) -> np.ndarray:
    """(heads, length) booleans."""
    if not positions.ndim or positions.shape[:-1] not in ((), (heads,)):
        raise ValueError(f"Give a layer (count,) or ({heads}, count), not {positions.shape}.")
    visible = np.zeros((heads, length), bool)
    if positions.size:
        if positions.dtype.kind not in "iu" or positions.min() < 0 or positions.max() >= length:
            raise ValueError(f"A view's positions must be integers from 0 to {length - 1}.")
        visible.ravel()[positions.astype(int) + length * np.arange(heads)[:, None]] = True
    return visible
