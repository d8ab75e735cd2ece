"""What a drafter's `loss` is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from specdec.kernels import Filters
from specdec.kernels.gradients import StockGradients
from specdec.learned.head import Head
from specdec.target import Tap


@dataclass(frozen=True)
class Example:
    """A prompt with the target's answer."""

    tokens: Sequence[int]
    prompt_length: int
    taps: Mapping[Tap, mx.array]  # (tokens - 1, hidden) each: the last token is never fed
    category: str = ""


class Batch:
    """Some prompts with their answers, end to end, a token a row.

    At the anchor `i` a drafter knows `tokens[: i + 1]`, and the taps before row `i`. Its first
    guess is for `tokens[i + 1]`, which is what the target made of row `i`.
    """

    tokens: np.ndarray  # (rows,)
    sequence: np.ndarray  # (rows,): which sequence a row is in,
    position: np.ndarray  # where in it,
    room: np.ndarray  # and how many tokens follow
    anchors: np.ndarray  # the rows from which a draft can start
    random: np.random.Generator  # seeded by the step, so that a resumed run draws the same

    def __init__(
        self,
        examples: Sequence[Example],
        kernels: StockGradients,
        teacher: Head,
        temperature: float,
        random: np.random.Generator,
    ) -> None:
        self._kernels, self._teacher, self._temperature = kernels, teacher, temperature
        lengths = np.array([len(example.tokens) for example in examples])
        self.sequence = np.repeat(np.arange(len(examples)), lengths)
        self.position = np.concatenate([np.arange(length) for length in lengths])
        self.room = lengths[self.sequence] - self.position - 1
        prompts = np.array([example.prompt_length for example in examples])[self.sequence]
        self.anchors = np.flatnonzero((self.position >= prompts) & (self.room > 0))
        self.tokens = np.concatenate([example.tokens for example in examples]).astype(np.int32)
        self.random, self._taps = random, {}
        for tap, first in examples[0].taps.items():
            end = mx.zeros((1, first.shape[1]))
            self._taps[tap] = mx.concatenate([x for e in examples for x in (e.taps[tap], end)])

    def tap(self, tap: Tap, rows: np.ndarray | None = None) -> mx.array:
        """(rows, hidden), by default of all rows. A sequence's last row is zeros."""
        return self._taps[tap] if rows is None else self._taps[tap][mx.array(rows)]

    def distil(self, logits: mx.array, rows: np.ndarray) -> mx.array:
        """(rows,): the cross-entropy of a head's logits against the target's distribution there."""
        picks = np.searchsorted(self.anchors, rows)
        if len(rows) != len(logits) or (self.anchors.take(picks, mode="clip") != rows).any():
            raise ValueError("distil needs a row of batch.anchors for each row of logits.")
        return self._kernels.cross_entropy(logits, self._target_probs, mx.array(picks, mx.int32))

    def hits(self, logits: mx.array, rows: np.ndarray) -> np.ndarray:
        """(rows,): whether a head's best guess is the token that follows that row."""
        best, ids = self._kernels.sample(logits, [0] * len(rows), Filters()), self._teacher.ids
        return np.asarray(best if ids is None else ids[best]) == self.tokens[rows + 1]

    @cached_property
    def _target_probs(self) -> mx.array:
        logits = self._teacher(self.tap("final", self.anchors))
        return self._kernels.softmax(logits, 1 / self._temperature)
