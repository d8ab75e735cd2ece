"""Scores a draft vocabulary, and draws from it with the target's own noise."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.kernels import Matrix
from specdec.speculation import DraftContext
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
        chances = self._kernels.softmax(logits)
        if sampler.takes_argmax:
            column = sampler.draw(logits, context.tokens)
            return (column if ids is None else ids[column]), mx.take(chances, column)
        if ids is not None:
            # The noise is keyed by token id, so the logits must stand in the target's columns.
            spread = mx.full((1, self._vocab_size), -mx.inf, logits.dtype)
            logits = mx.put_along_axis(spread, ids[None], logits, axis=1)
        token = sampler.draw(logits, context.tokens, mx.concatenate(list(draft)) if draft else ())
        best = mx.take(chances, self._kernels.top_k(chances, 1)[0])
        return token, best if sampler.is_greedy else _shared_noise(best, first=True)

    def best(
        self,
        logits: mx.array,
        context: DraftContext,
        paths: Sequence[Sequence[int]],
        count: int,
        ids: mx.array | None = None,
    ) -> list[list[tuple[int, float]]]:
        """For each row, which follows that path, `count` tokens with their probabilities.

        The token that `draw` gives comes first, and is given the highest probability.
        """
        columns, drawn = self._kernels.top_k(logits, min(count, logits.shape[1])), []
        chances = mx.take_along_axis(self._kernels.softmax(logits), columns, axis=1)
        listed = self.ids if ids is None else ids
        tokens = columns if listed is None else listed[columns]
        for row, path in enumerate([] if context.sampler.takes_argmax else paths):
            before = [mx.array(list(path), mx.int32)] if path else []
            drawn.append(self.draw(logits[row : row + 1], context, before, ids)[0])
        mx.eval(tokens, chances, drawn)
        choices, arrays = [], (np.asarray(tokens).tolist(), np.asarray(chances).tolist())
        for row, (own, odds) in enumerate(zip(*arrays, strict=True)):
            ranked = [own[i] for i in sorted(range(len(own)), key=odds.__getitem__, reverse=True)]
            ranked = list(dict.fromkeys([int(drawn[row]), *ranked])) if drawn else ranked
            odds.sort(reverse=True)
            if not context.sampler.is_greedy:
                # In float32, so that a tree's main path has exactly a chain's confidence.
                odds = [
                    float(_shared_noise(np.float32(p), first=not i)) for i, p in enumerate(odds)
                ]
            choices.append(list(zip(ranked, odds, strict=False)))
        return choices


def _shared_noise(chance: Any, first: bool) -> Any:
    """The confidence under sampling: half of the probability, plus a half for the drawn token.

    The target draws with the same noise, so it often agrees even where no token is likely.
    """
    return (chance + first) / 2


def head_rows(target: Target, ids: Sequence[int]) -> Matrix:
    """Those rows of the target's head, unquantised, with its bias if it has one."""
    head, rows = target.network.head, mx.array(list(ids), mx.int32)
    weight = head.lookup(rows)
    bias = head(mx.zeros((1, target.hidden_size), weight.dtype))[0, rows]
    return Matrix(weight, bias=bias if bias.any() else None)
