"""Models that reason before they answer."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from specdec.speculation import Constraint
from specdec.target import Target

MARKER_TOKENS = 8  # at a prompt's end, which hold any marker and the space after it


def opens_reasoning(tokenizer: Any, prompt: Sequence[int]) -> bool:
    """Some templates write the opening marker themselves, so the model never does."""
    end = tokenizer.decode(list(prompt[-MARKER_TOKENS:])).rstrip()
    return bool(tokenizer.has_thinking and end.endswith(tokenizer.think_start))


class AfterReasoning(Constraint):
    """Leaves the reasoning free, and holds the text after its closing marker to `answer`."""

    # Once it is started:
    _marker: list[int]
    _free: np.ndarray

    def __init__(self, answer: Constraint) -> None:
        self._answer, self._reasoning, self._answered = answer, list[int](), 0

    def start(self, target: Target, end_tokens: Collection[int]) -> "AfterReasoning":
        own = AfterReasoning(self._answer.start(target, end_tokens))
        own._marker = list(target.tokenizer.think_end_tokens)
        own._free = ~np.isin(np.arange(target.vocab_size), list(end_tokens))
        return own

    def mask(self) -> np.ndarray:
        return self._answer.mask() if self._is_closed else self._free

    def advance(self, token: int) -> None:
        if self._is_closed:
            self._answer.advance(token)
            self._answered += 1
        else:
            self._reasoning.append(token)

    def rollback(self, count: int) -> None:
        if of_answer := min(count, self._answered):
            self._answer.rollback(of_answer)
            self._answered -= of_answer
        del self._reasoning[len(self._reasoning) - (count - of_answer) :]

    @property
    def _is_closed(self) -> bool:
        return self._reasoning[-len(self._marker) :] == self._marker
