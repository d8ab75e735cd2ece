"""Acceptance rules: which tokens a verify pass emits."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.sampling.sampler import Sampler


class Match:
    """The target draws every position itself; a draft token stands if it equals that draw.

    Every emitted token is the target's own, so the text for a seed does not depend on the drafter.
    """

    def __init__(
        self, sampler: Sampler, logits: mx.array, tokens: Sequence[int], draft: Sequence[int]
    ) -> None:
        """`logits` has a row for the last of `tokens`, and one for each draft token."""
        self._sampler, self._draft = sampler, draft
        self._tokens = list(tokens) if sampler.processors else []
        # What the engine must evaluate before it iterates.
        self.work = logits if sampler.processors else sampler.draw(logits, tokens, draft)

    def __iter__(self) -> Iterator[int]:
        """The accepted draft tokens, then one more."""
        for row, token in enumerate(self._draws()):
            yield token
            if row == len(self._draft) or token != self._draft[row]:
                return

    def _draws(self) -> Iterator[int]:
        if not self._sampler.processors:
            yield from np.asarray(self.work).tolist()
            return
        # One row at a time: processors may keep state, so they must never see a rejected row.
        for row in range(len(self._draft) + 1):
            history = [*self._tokens, *self._draft[:row]]
            yield self._sampler.draw_processed(self.work[row : row + 1], history)


RULES = {"match": Match}


def find_rule(name: str) -> type[Match]:
    if name not in RULES:
        raise SpecdecError(f"Unknown acceptance rule {name!r}. Choose from: {', '.join(RULES)}.")
    return RULES[name]
