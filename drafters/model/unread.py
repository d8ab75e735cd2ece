"""Lets a small model copy from the part of a prompt that it did not read.

Say that a token followed the text's last n tokens there, and has a share s of all that followed
the last one. Its probability p then becomes 2.5 n**1.5 p + s n**2 / 12, before normalising.
The constants were fitted by likelihood, with SmolLM2-135M along the 1.7B's answers.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

from specdec.learned import Head

LONGEST = 8  # a match is not followed further back than this
LATEST = 64  # only so many of a token's uses are counted
FACTOR, FACTOR_POWER = 2.5, 1.5
TERM, TERM_POWER = 1 / 12, 2.0


class Unread:
    """`gap` has the positions in `tokens` that the model skips."""

    def __init__(self, tokens: Sequence[int], gap: range) -> None:
        self._tokens = tokens
        self._places: dict[int, list[int]] = defaultdict(list)
        for place in gap:
            self._places[tokens[place]].append(place)

    def correct(self, head: Head, logits: mx.array, paths: Sequence[Sequence[int]]) -> mx.array:
        """`logits` has a row for what follows the text and each of the `paths`."""
        places, factors, terms = [], [], []
        for row, path in enumerate(paths):
            for token, (length, share) in self._followers(path).items():
                column = head.column(token)
                if column is not None and column < logits.shape[1]:
                    places.append(row * logits.shape[1] + column)
                    factors.append(math.log(FACTOR * length**FACTOR_POWER))
                    terms.append(math.log(TERM * share * length**TERM_POWER))
        if not places:
            return logits
        # The other logits stay as they are, since a repetition penalty depends on their signs.
        at = mx.array(places)
        logprobs = mx.take(head.logprobs(logits), at)
        rises = mx.logaddexp(mx.array(factors), mx.array(terms) - logprobs)
        return logits.reshape(-1).at[at].add(rises.astype(logits.dtype)).reshape(logits.shape)

    def _followers(self, path: Sequence[int]) -> dict[int, tuple[int, float]]:
        """Each token's longest match, and its share."""
        tokens, tail = self._tokens, [*self._tokens[-LONGEST:], *path]
        places = self._places.get(tail[-1], [])[-LATEST:]
        lengths = defaultdict(list)
        for place in places:
            length, most = 1, min(LONGEST, place + 1)
            while length < most and tokens[place - length] == tail[-1 - length]:
                length += 1
            lengths[tokens[place + 1]].append(length)
        return {token: (max(each), len(each) / len(places)) for token, each in lengths.items()}
