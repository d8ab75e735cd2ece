"""Restricts a network to a few row counts, like a compiled graph, to measure what that costs."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.kernels import Span
from specdec.target.network import (
    Network,
    Packed,
    Result,
    Share,
    Wrapper,
    by_sequence,
    depths,
    joined,
)

MAX_ROWS = 1024


def check_rows(rows: Any) -> tuple[int, ...]:
    if rows is None:
        return ()
    counts = rows if isinstance(rows, list | tuple) else [rows]
    if not all(type(count) is int and 0 < count <= MAX_ROWS for count in counts):
        raise SpecdecError(
            f"rows must list counts from 1 to {MAX_ROWS}, as in [1,64], not {rows!r}."
        )
    return tuple(sorted(set(counts)))


class FixedRows(Wrapper):
    """Each sequence gets passes of its own. One that is too wide is cut, and the rest is padded
    with rows that are never kept."""

    packs = False

    def __init__(self, inner: Network, counts: tuple[int, ...], context_length: int) -> None:
        super().__init__(inner)
        self._counts, self._context_length = counts, context_length

    def with_layers(self, kept: Sequence[int]) -> Network:
        return FixedRows(self.inner.with_layers(kept), self._counts, self._context_length)

    def __call__(self, batch: Packed) -> Result:
        return by_sequence(self._run, batch)

    def _run(self, share: Share) -> Result:
        tokens, span, caches, scored, taps = share
        earlier = len(span.parents) - span.rows
        if earlier and not self.takes_trees:  # its cache still holds the last pass's padding
            raise SpecdecError("With fixed rows, this model takes one pass between commits.")
        results = []
        for first in range(0, span.rows, self._counts[-1]):
            end = min(first + self._counts[-1], span.rows)
            parents, positions = span.parents[: earlier + end], span.rope_positions[first:end]
            part = Span(span.committed, parents, end - first, positions)
            wanted = max(0, end - max(first, span.rows - scored))
            results.append(self._padded(Share(tokens[first:end], part, caches, wanted, taps)))
        return joined(results)

    def _padded(self, share: Share) -> Result:
        tokens, span, caches, scored, taps = share
        rows, last = span.rows, len(span.parents) - 1
        room = max(0, self._context_length - span.committed - depths(span)[-1] - 1)
        spare = min(next(count for count in self._counts if count >= rows) - rows, room)
        parents = [*span.parents, *range(last, last + spare)]
        positions = [*span.rope_positions, *list(span.rope_positions[-1:]) * spare]
        padded = Span(span.committed, parents, rows + spare, positions)
        if spare:
            tokens = mx.concatenate([tokens, mx.repeat(tokens[-1:], spare, axis=0)])
        wanted = scored + spare if scored else 0
        logits, states = self.inner(Share(tokens, padded, caches, wanted, taps).alone())
        return logits[:scored], {tap: state[:rows] for tap, state in states.items()}
