"""Tells a trained head which token n-gram lookup expects, so that it can copy from its text.

The head learns how far to trust that guess. The guess's logit gains `a + b * gap`, where `gap` is
how far it lies below the best logit. `a` and `b` are read from the head's state, by a pair of
rows for each length of match.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from drafters.ngram import Index
from specdec import Target
from specdec.learned import Batch, DraftState, Head, Stored, Weights

KEY = "lookup_bias"  # in a config
SIZES = range(4, 0, -1)  # of the n-grams that are looked up
LENGTHS = (1, 2, 3, 4, 5, 7, 10, 16)  # the shortest match that each pair of rows serves
GAP_UNIT = 0.1  # a gap is about ten times a useful `a`

Guess = tuple[int, int]  # its column, and the length of its match: 0 if there is no guess


@dataclass
class LookupState(DraftState):
    index: Index = field(init=False, repr=False, compare=False)


class LookupBias:
    def __init__(self, weights: Weights, name: str) -> None:
        self._project = weights.tap_projection(name, 2 * len(LENGTHS), ["final"], start=0)

    def in_draft(
        self, state: DraftState, paths: Sequence[Sequence[int]], x: mx.array, logits: mx.array
    ) -> mx.array:
        """`x` and `logits` have a row for each path of drafted tokens."""
        assert isinstance(state, LookupState)
        guesses = np.array([_guess(state.index, path, state.head) for path in paths], np.int32)
        return self(x, logits, guesses) if guesses.any() else logits

    def __call__(self, x: mx.array, logits: mx.array, guesses: np.ndarray) -> mx.array:
        """`guesses` has a `Guess` for each row."""
        columns, lengths = mx.array(guesses[:, :1]), guesses[:, 1:]
        pairs = 2 * np.maximum(np.searchsorted(LENGTHS, lengths, "right") - 1, 0) + np.arange(2)
        trust = mx.take_along_axis(self._project({"final": x}), mx.array(pairs), axis=1)
        a, b = mx.split(trust * mx.array((lengths > 0) * [1, GAP_UNIT]), 2, axis=1)
        guessed = mx.take_along_axis(logits, columns, axis=1)
        gap = mx.stop_gradient(logits.max(axis=1, keepdims=True) - guessed)
        return mx.put_along_axis(logits, columns, guessed + a + b * gap, axis=1)


def with_index(state: DraftState) -> LookupState:
    indexed = LookupState(state.context, state.cache)
    indexed.head, indexed.index = state.head, Index(state.context.tokens, SIZES)
    return indexed


def with_zero_bias(stored: Stored, target: Target, name: str) -> Stored:
    """The same drafter, with a bias for training to learn."""
    if stored.config.get(KEY):
        return stored
    zeros = {f"{name}.weight": mx.zeros((2 * len(LENGTHS), target.hidden_size))}
    return replace(stored, config=stored.config | {KEY: True}, tensors=stored.tensors | zeros)


def guesses_in(batch: Batch, head: Head) -> np.ndarray:
    """(rows, 2): at each anchor, the `Guess` for the next token."""
    guesses = np.zeros((len(batch.tokens), 2), np.int32)
    for first in np.flatnonzero(batch.position == 0):
        anchor, last = first + batch.prompt_length[first], first + batch.room[first]
        text = batch.tokens[first:anchor].tolist()
        index = Index(text, SIZES)
        for row in range(anchor, last):
            text.append(int(batch.tokens[row]))
            guesses[row] = _guess(index, (), head)
    return guesses


def _guess(index: Index, path: Sequence[int], head: Head) -> Guess:
    following, length = index.follow(path, 1)
    column = head.column(following[0]) if following else None
    return (0, 0) if column is None else (column, length)
