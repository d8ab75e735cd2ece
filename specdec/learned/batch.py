"""What a drafter's `loss` is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels import Filters
from specdec.kernels.gradients import StockGradients
from specdec.learned.head import Head
from specdec.learned.losses import Loss, Teacher, find_loss
from specdec.target import Tap


@dataclass(frozen=True)
class Example:
    """A prompt with the target's answer."""

    tokens: Sequence[int]
    prompt_length: int
    taps: Mapping[Tap, mx.array]  # (tokens - 1, hidden) each: the last token is never fed
    category: str = ""

    @property
    def anchors(self) -> int:
        return max(0, len(self.tokens) - self.prompt_length - 1)


class Batch:
    """Some prompts with their answers, end to end, a token a row.

    At the anchor `i` a drafter knows `tokens[: i + 1]`, and the taps before row `i`. Its first
    guess is for `tokens[i + 1]`, which is what the target made of row `i`.
    """

    tokens: np.ndarray  # (rows,)
    sequence: np.ndarray  # (rows,): which sequence a row is in,
    position: np.ndarray  # where in it,
    room: np.ndarray  # how many tokens follow
    prompt_length: np.ndarray  # its sequence's
    anchors: np.ndarray  # the rows from which a draft can start
    random: np.random.Generator  # seeded by the step, so that a resumed run draws the same
    progress: float  # the share of the training's steps that are done, or 1 if it has no end

    def __init__(
        self,
        examples: Sequence[Example],
        kernels: StockGradients,
        teacher: Head,
        temperature: float,
        random: np.random.Generator,
        loss: Loss | None = None,
        others: tuple[int, int] = (0, 0),
        progress: float = 1.0,
    ) -> None:
        """`others` is the step's anchors before and after these, which other processes take."""
        self._loss, self._others = loss or find_loss("kl"), others
        self.progress = progress
        self.distilled = 0  # rows that `distil` has been given
        self._kernels, self._teacher, self._temperature = kernels, teacher, temperature
        lengths = np.array([len(example.tokens) for example in examples])
        self.sequence = np.repeat(np.arange(len(examples)), lengths)
        self.position = np.concatenate([np.arange(length) for length in lengths])
        self.room = lengths[self.sequence] - self.position - 1
        self.prompt_length = np.array([e.prompt_length for e in examples])[self.sequence]
        self.anchors = np.flatnonzero((self.position >= self.prompt_length) & (self.room > 0))
        self.tokens = np.concatenate([example.tokens for example in examples]).astype(np.int32)
        self.random, self._taps = random, {}
        for tap, first in examples[0].taps.items():
            end = mx.zeros((1, first.shape[1]))
            self._taps[tap] = mx.concatenate([x for e in examples for x in (e.taps[tap], end)])

    def tap(self, tap: Tap, rows: np.ndarray | None = None) -> mx.array:
        """(rows, hidden), by default of all rows. A sequence's last row is zeros."""
        return self._taps[tap] if rows is None else self._taps[tap][mx.array(rows)]

    def sample_drafts(self, share: float, mean_length: float) -> tuple[np.ndarray, np.ndarray]:
        """That share of the anchors, and for each a length from 1, as far as its answer goes.

        The draws do not depend on how processes share the step.
        """
        before, after = self._others
        total = before + len(self.anchors) + after
        count = max(1, round(min(share, 1) * total))
        picks = np.sort(self.random.choice(total, count, replace=False)) - before
        lengths = 1 + self.random.exponential(mean_length, count).astype(int)
        if not (ours := (picks >= 0) & (picks < len(self.anchors))).any():
            return self.anchors[:1], np.ones(1, int)
        anchors = self.anchors[picks[ours]]
        return anchors, np.minimum(lengths[ours], self.room[anchors])

    def draw_for_anchors(self) -> np.ndarray:
        """(anchors,): uniform from 0 to 1, and the same however processes share the step."""
        before, after = self._others
        return self.random.random(before + len(self.anchors) + after)[before:][: len(self.anchors)]

    def distil(self, logits: mx.array, rows: np.ndarray) -> mx.array:
        """(rows,): `train.loss` of a head's logits, against the target's distribution there."""
        picks = np.searchsorted(self.anchors, rows)
        if len(rows) != len(logits) or (self.anchors.take(picks, mode="clip") != rows).any():
            raise ValueError("distil needs a row of batch.anchors for each row of logits.")
        self.distilled += len(rows)
        probs, entropy, labels = self._targets
        teacher = Teacher(self._kernels, probs, entropy, mx.array(picks, mx.int32), labels[picks])
        losses = self._loss(logits, teacher)
        if getattr(losses, "shape", None) != (len(rows),):
            raise SpecdecError(f"{type(self._loss).__name__} must give a value for each row.")
        return losses

    def hits(self, logits: mx.array, rows: np.ndarray) -> np.ndarray:
        """(rows,): whether a head's best guess is the token that follows that row."""
        best, ids = self._kernels.sample(logits, [0] * len(rows), Filters()), self._teacher.ids
        return np.asarray(best if ids is None else ids[best]) == self.tokens[rows + 1]

    @cached_property
    def _targets(self) -> tuple[mx.array, mx.array, np.ndarray]:
        """For each anchor: the target's distribution, its entropy, and the next token's column."""
        logits = self._teacher(self.tap("final", self.anchors))
        logits = logits if self._temperature == 1 else logits * (1 / self._temperature)
        labels = self.tokens[self.anchors + 1]
        if self._teacher.ids is not None:
            columns = {token: i for i, token in enumerate(np.asarray(self._teacher.ids).tolist())}
            labels = np.array([columns.get(token, -1) for token in labels.tolist()])
        return self._kernels.softmax(logits), self._kernels.entropy(logits), labels
