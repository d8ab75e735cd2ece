"""Cuts the rows of a live sequence into examples, so that none is long however long the text is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import mlx.core as mx

from specdec.learned import Example
from specdec.target import Tap

ANCHORS = 128  # in a passage, at most
CONTEXT = 256  # the rows before them that it keeps, which is as far as our drafters attend

Taps = Mapping[Tap, mx.array]


class Passage:
    """The rows from the position `first_anchor` on, and some before it."""

    def __init__(self, first_anchor: int) -> None:
        self._first_anchor, self._start = first_anchor, max(0, first_anchor - CONTEXT)
        self._end = 0  # the position after the last row that it has been shown
        self._tokens: Sequence[int] = []
        self._pieces: list[Taps] = []

    @classmethod
    def of(cls, example: Example) -> Self:
        passage = cls(example.prompt_length)
        passage._end, passage._tokens = len(example.tokens) - 1, example.tokens
        passage._pieces = [example.taps]
        return passage

    @property
    def anchors(self) -> int:
        return max(0, self._end - self._first_anchor)

    def extend(self, text: Sequence[int], taps: Taps) -> Iterator["Passage"]:
        """Takes the next rows of the `text`, and yields the passages that they begin."""
        first, end = self._end, self._end + len(next(iter(taps.values())))
        self._end = min(end, self._first_anchor + ANCHORS)
        self._tokens = text[self._start : self._end + 1]
        rows = slice(max(0, self._start - first), self._end - first)
        if (rows.start, rows.stop) == (0, end - first):
            self._pieces.append(taps)
        else:  # a copy, since a slice would hold on to all of a long prompt's rows
            self._pieces.append({tap: mx.contiguous(x[rows]) for tap, x in taps.items()})
            mx.async_eval(self._pieces[-1])
        if self._end < end:
            following = Passage(self._end)
            following._end = self._end
            skipped = following._start - self._start
            following._pieces = [{tap: x[skipped:] for tap, x in self._taps().items()}]
            mx.async_eval(following._pieces)  # or its graph would hold every earlier passage
            yield following
            yield from following.extend(text, {tap: x[rows.stop :] for tap, x in taps.items()})

    def example(self) -> Example:
        """Its taps are in bfloat16, as those of `specdec train` are."""
        return Example(self._tokens, self._first_anchor - self._start, self._taps())

    def _taps(self) -> dict[Tap, mx.array]:
        return {
            tap: mx.concatenate([piece[tap].astype(mx.bfloat16) for piece in self._pieces])
            for tap in self._pieces[0]
        }
