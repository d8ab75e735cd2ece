"""Lookups draft for the small model, as in staged speculation (arXiv 2308.04623).

A step also takes the tokens that followed the same words earlier in the text. Where the model then
chooses those very tokens, their logits are at hand, and it gives the same draft in fewer steps.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

import mlx.core as mx

from drafters.ngram import Index
from specdec import Rows, Target
from specdec.learned import DraftBuilder

SIZES = range(3, 1, -1)  # the n-grams that are looked up; one token alone is too seldom right


class GuessedChain:
    """One draft's first choices, among pending rows that also hold wrong guesses.

    It starts from `rows`, which the model has missed of the text, up to the anchor.
    """

    def __init__(self, model: Target, rows: Rows, index: Index, guesses: int) -> None:
        self._model, self._first, self._index, self._guesses = model, rows, index, guesses
        self._tokens: list[int] = list(rows.tokens)  # type: ignore[arg-type]
        self._rows: list[int] = []  # the pending row of each of those tokens that has been fed
        self.real_rows = list(range(len(self._tokens)))

    def build(
        self,
        builder: DraftBuilder,
        run: Callable[[Rows, int], mx.array],
        add: Callable[[DraftBuilder, mx.array], None],
    ) -> None:
        """`run` feeds rows, and gives the logits of so many of the last. `add` adds a depth."""
        cache, real = self._first.cache, len(self.real_rows)
        while True:
            room = min(self._guesses, builder.limit - builder.depth - 1)
            guess, matched = self._index.follow(self._tokens[real:], room)
            guess = guess[: matched // 2]  # a short match seldom holds for long
            first, unfed = cache.pending, self._tokens[len(self._rows) :]
            last = first + len(unfed) - 1
            parents = [self._rows[-1] if self._rows else -1, *range(first, last + len(guess))]
            embeddings = None if self._rows else self._embeddings(guess)
            rows = Rows(cache, unfed + guess, parents=parents, embeddings=embeddings)
            logits = run(rows, 1 + len(guess))
            self._rows += range(first, last)
            for i, guessed in enumerate([*guess, None]):
                self._rows.append(last + i)
                add(builder, logits[i : i + 1] if guess else logits)
                if not builder.goes_on():
                    return
                self._tokens.append(builder.paths[0][-1])
                if self._tokens[-1] != guessed:
                    break

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        """For `Cache.commit`: the pending rows that spell the start of `tokens`."""
        return self._rows[: sum(takewhile(bool, map(int.__eq__, self._tokens, tokens)))]

    def _embeddings(self, guess: list[int]) -> mx.array | None:
        given = self._first.embeddings
        if given is None or not guess:
            return given
        return mx.concatenate([given, self._model.embed(guess).astype(given.dtype)])
