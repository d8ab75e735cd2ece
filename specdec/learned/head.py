"""Scores a draft vocabulary, and draws from it with the target's own noise."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.kernels import Kernels, Matrix
from specdec.speculation import DraftContext
from specdec.target import Target
from specdec.weights import Converter

TOP_CHOICES = 3  # the target's best tokens at each position that a `TextHead` adds


@dataclass(frozen=True)
class FullMatrix:
    """The matrix that a head was cut from, which has the rows for a sequence's added tokens."""

    row_of: Mapping[int, int] | range  # for each token that it can score
    take: Callable[[mx.array], Matrix]  # those rows, unquantised
    max_added: int  # tokens that a sequence may add


class Head:
    """Maps (rows, hidden) to logits. Column i stands for the target's token `ids[i]`."""

    def __init__(
        self,
        target: Target,
        score: Callable[[mx.array], mx.array],
        ids: Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
        full: FullMatrix | None = None,
    ) -> None:
        self._full = full if full and full.max_added else None
        self._kernels, self._vocab_size, self._score = target.kernels, target.vocab_size, score
        self.ids = None if ids is None else mx.array(list(ids), mx.int32)  # None is every token
        # Which rows of the full matrix the columns are, for cutting other matrices to match.
        self.rows = None if rows is None else mx.array(list(rows), mx.int32)

    def __call__(self, x: mx.array) -> mx.array:
        return self._score(x)

    def for_sequence(self, context: DraftContext) -> "Head":
        """The head to keep in a sequence's state. It may have further columns, for that text."""
        return TextHead(self, self._full, context) if self._full else self

    def catch_up(self) -> None:
        """Called before each draft to add the text's new tokens. It may change `ids` and `rows`."""

    def extend(self, logits: mx.array, x: mx.array) -> mx.array:
        """Adds the sequence's own columns to what the shared head made of `x`."""
        return logits

    @cached_property
    def core(self) -> dict[int, int]:
        """The column of each of its `ids`."""
        ids = () if self.ids is None else np.asarray(self.ids).tolist()
        return {token: column for column, token in enumerate(ids)}

    def column(self, token: int) -> int | None:
        """None if it does not score that token."""
        return token if self.ids is None else self.core.get(token)

    def logprobs(self, logits: mx.array) -> mx.array:
        return self._kernels.log_softmax(logits)

    def entropy(self, logits: mx.array) -> mx.array:
        """(rows,): in nats, and like the confidence at a temperature of 1."""
        return self._kernels.entropy(logits)

    def draw(
        self,
        logits: mx.array,
        context: DraftContext,
        draft: Sequence[mx.array] = (),
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        """The token that follows `draft`, and the confidence in it: lazy, and each (1,).

        `logits` is one row, for `ids` if they are given and otherwise for the head's own.
        """
        ids, sampler = self.ids if ids is None else ids, context.sampler
        probs = self._kernels.softmax(logits)
        if sampler.takes_argmax:
            column = sampler.draw(logits, context.tokens)
            return (column if ids is None else ids[column]), mx.take(probs, column)
        before = mx.concatenate(list(draft)) if draft else ()
        token = sampler.draw(self._spread(logits, ids), context.tokens, before)
        best = mx.take(probs, self._kernels.top_k(probs, 1)[0])
        return token, best if sampler.is_greedy else _shared_noise(best, first=True)

    def best(
        self,
        logits: mx.array,
        context: DraftContext,
        paths: Sequence[Sequence[int]],
        count: int,
        ids: mx.array | None = None,
    ) -> list[list[tuple[int, float]]]:
        """For each row, which follows that path, up to `count` tokens with their confidences.

        Under sampling they are drawn without replacement. The confidences go by rank, the highest
        first, so that none gives its own token away.
        """
        ids, sampler = self.ids if ids is None else ids, context.sampler
        count = min(count, logits.shape[1])
        columns = self._kernels.top_k(logits, count)
        probs = mx.take_along_axis(self._kernels.softmax(logits), columns, axis=1)
        if sampler.takes_argmax:
            tokens = columns if ids is None else ids[columns]
            mx.eval(tokens, probs)
            return list(map(_ranked, np.asarray(tokens).tolist(), np.asarray(probs).tolist()))
        mx.async_eval(probs)
        ranked = sampler.draw_siblings(self._spread(logits, ids), context.tokens, paths, count)
        odds = -np.sort(-np.asarray(probs), axis=1)
        if not sampler.is_greedy:
            # In float32, so that a tree's main path has exactly a chain's confidence.
            odds = _shared_noise(odds, first=np.arange(count) == 0)
        rows = zip(ranked, odds.tolist(), strict=True)
        return [list(zip(row, confidences, strict=False)) for row, confidences in rows]

    def _spread(self, logits: mx.array, ids: mx.array | None) -> mx.array:
        """The noise is keyed by token id, so the logits must stand in the target's columns."""
        if ids is None:
            return logits
        spread = mx.full((len(logits), self._vocab_size), -mx.inf, logits.dtype)
        return mx.put_along_axis(spread, ids[None], logits, axis=1)


class TextHead(Head):
    """A fixed core, then the latest other tokens of a sequence and of the target's top choices.

    They join in the order of the text, so the columns do not depend on when drafts were asked for.
    """

    def __init__(self, shared: Head, full: FullMatrix, context: DraftContext) -> None:
        vars(self).update(vars(shared))
        self._shared, self._source, self._context = shared, full, context
        self._added: dict[int, int] = {}  # their rows in the full matrix, the oldest first
        self._columns: dict[int, int] = {}  # theirs in the logits
        self._matrix: Matrix | None = None
        self._read = 0  # tokens

    def __call__(self, x: mx.array) -> mx.array:
        return self.extend(self._score(x), x)

    def catch_up(self) -> None:
        if not (count := min(self._add_tokens(), len(self._added))):
            return
        ids, rows = (
            mx.array(list(values), mx.int32) for values in (self._added, self._added.values())
        )
        arrays = self._source.take(rows[-count:]).arrays
        if self._matrix is not None and (kept := len(self._added) - count):
            pairs = zip(self._matrix.arrays, arrays, strict=True)
            arrays = [mx.concatenate([old[-kept:], new]) for old, new in pairs]
        self._matrix = Matrix(arrays[0], bias=arrays[1] if len(arrays) > 1 else None)
        assert self._shared.ids is not None and self._shared.rows is not None
        self._columns = dict(zip(self._added, itertools.count(len(self._shared.ids))))
        self.ids = mx.concatenate([self._shared.ids, ids])
        self.rows = mx.concatenate([self._shared.rows, rows])

    def column(self, token: int) -> int | None:
        return self._columns.get(token, self._shared.column(token))

    def extend(self, logits: mx.array, x: mx.array) -> mx.array:
        if (matrix := self._matrix) is None:
            return logits
        added = self._kernels.dot_rows(x, matrix.weight)
        added = added if matrix.bias is None else added + matrix.bias
        return mx.concatenate([logits, added.astype(logits.dtype)], axis=1)

    def _add_tokens(self) -> int:
        """Adds the text's new tokens, evicting the oldest, and returns how many were added."""
        context, added, count = self._context, self._added, 0
        core, row_of = self._shared.core, self._source.row_of
        for position in range(self._read, len(context.tokens)):
            place = position - context.prompt_length
            choices = context.choices[place] if 0 <= place < len(context.choices) else ()
            for token in (context.tokens[position], *choices):
                if token not in core and token not in added and token in row_of:
                    added[token], count = row_of[token], count + 1
                    if len(added) > self._source.max_added:
                        del added[next(iter(added))]
        self._read = len(context.tokens)
        return count


def _ranked(tokens: list[int], probs: list[float]) -> list[tuple[int, float]]:
    """Plain Python is quicker than NumPy for so few, once a pass has emptied the CPU's caches."""
    return sorted(zip(tokens, probs, strict=True), key=itemgetter(1), reverse=True)


def _shared_noise(prob: Any, first: Any) -> Any:
    """The confidence under sampling: half of the probability, plus a half for the drawn token.

    The target draws with the same noise, so it often agrees even where no token is likely.
    """
    return (prob + first) / 2


def head_rows(target: Target, ids: Sequence[int]) -> Matrix:
    """Those rows of the target's head, unquantised, with its bias if it has one."""
    return row_reader(target)(mx.array(list(ids), mx.int32))


def row_reader(model: Target) -> Callable[[mx.array], Matrix]:
    head = model.network.head
    bias = head(mx.zeros((1, model.hidden_size), head.lookup(mx.array([0])).dtype))[0]
    has_bias = bool(bias.any())
    return lambda rows: Matrix(head.lookup(rows), bias=bias[rows] if has_bias else None)


def cut_head(
    target: Target,
    model: Target,
    ids: Sequence[int],
    weights: str | Converter,
    most_added: int,
    kernels: Kernels | None = None,
) -> Head:
    """`model`'s head for only those ids, in that format. `model` may be the target."""
    converter = Converter(weights) if isinstance(weights, str) else weights
    shared, take = range(min(model.vocab_size, target.vocab_size)), row_reader(model)
    matrix = converter.convert(take(mx.array(list(ids), mx.int32)), path="draft_vocab")
    full = FullMatrix(shared, take, most_added)
    return Head(target, (kernels or model.kernels).projection([matrix]), ids, ids, full)
