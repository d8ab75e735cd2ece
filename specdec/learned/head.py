"""Scores a draft vocabulary, and draws from it with the target's own noise."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from specdec.engine import DraftContext
from specdec.kernels import Matrix
from specdec.target import Target


class Head:
    """Maps (rows, hidden) to logits. Column i stands for the target's token `ids[i]`."""

    def __init__(
        self,
        target: Target,
        score: Callable[[mx.array], mx.array],
        ids: Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
    ) -> None:
        self._kernels, self._vocab_size, self._score = target.kernels, target.vocab_size, score
        self.ids = None if ids is None else mx.array(list(ids), mx.int32)  # None is every token
        # Which rows of the full matrix the columns are, for cutting other matrices to match.
        self.rows = None if rows is None else mx.array(list(rows), mx.int32)

    def __call__(self, x: mx.array) -> mx.array:
        return self._score(x)

    def draw(
        self,
        logits: mx.array,
        context: DraftContext,
        draft: Sequence[mx.array] = (),
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        """The token that follows `draft`, and its probability: lazy, and each of shape (1,).

        `logits` is one row, for `ids` if they are given and otherwise for the head's own.
        """
        ids, sampler = self.ids if ids is None else ids, context.sampler
        if ids is not None and not sampler.takes_argmax:
            # The noise is keyed by token id, so the logits must stand in the target's columns.
            spread = mx.full((1, self._vocab_size), -mx.inf, logits.dtype)
            logits, ids = mx.put_along_axis(spread, ids[None], logits, axis=1), None
        earlier = mx.concatenate(list(draft)) if draft and not sampler.takes_argmax else ()
        column = sampler.draw(logits, context.tokens, earlier)
        confidence = mx.take(self._kernels.softmax(logits), column)
        return (column if ids is None else ids[column]), confidence


def head_rows(target: Target, ids: Sequence[int]) -> Matrix:
    """Those rows of the target's head, unquantised, with its bias if it has one."""
    head, rows = target.network.head, mx.array(list(ids), mx.int32)
    weight = head.lookup(rows)
    bias = head(mx.zeros((1, target.hidden_size), weight.dtype))[0, rows]
    return Matrix(weight, bias=bias if bias.any() else None)
