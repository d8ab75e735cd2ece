"""What training lowers at each drafted position."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError, check_number
from specdec.kernels.gradients import StockGradients

LK_SLOPE = 3.0  # how soon LK leaves KL for the total variation, as acceptance rises


@dataclass(frozen=True)
class Teacher:
    """The target's distribution at the rows of some logits, in the same columns."""

    _kernels: StockGradients
    _probs: mx.array  # (anchors, columns)
    _entropy: mx.array  # (anchors,)
    _picks: mx.array  # (rows,): each row's anchor
    labels: np.ndarray  # (rows,): the column of the answer's token, or -1 if there is none

    @property
    def probs(self) -> mx.array:
        """(rows, columns)"""
        return self._probs[self._picks]

    def kl(self, logits: mx.array) -> mx.array:
        """(rows,): from the target's distribution to the softmax of `logits`."""
        cross = self._kernels.cross_entropy(logits, self._probs, self._picks)
        return cross - self._entropy[self._picks]

    def acceptance(self, logits: mx.array) -> mx.array:
        """(rows,): the chance that a token sampled from `logits` is accepted."""
        return self._kernels.overlap(logits, self._probs, self._picks)

    def cross_entropy(self, logits: mx.array) -> mx.array:
        """(rows,): of the answer's token, or 0 where that has no column."""
        rows, one_hot = np.arange(len(logits)), np.zeros(logits.shape, np.float32)
        one_hot[rows, self.labels] = 1
        losses = self._kernels.cross_entropy(logits, mx.array(one_hot), mx.array(rows, mx.int32))
        return losses * (mx.array(self.labels) >= 0)


class Loss(ABC):
    """Derive from it for a loss of your own, and give that as `train.loss`."""

    @abstractmethod
    def __call__(self, logits: mx.array, teacher: Teacher) -> mx.array:
        """From (rows, columns) logits, a value for each row."""


def _lk(teacher: Teacher, logits: mx.array) -> mx.array:
    """arXiv 2602.23881. The total variation is what acceptance needs, but its gradient is
    faint while the drafter is still poor."""
    acceptance = teacher.acceptance(logits)
    share = mx.exp(-LK_SLOPE * mx.stop_gradient(acceptance))
    return share * teacher.kl(logits) + (1 - share) * (1 - acceptance)


TERMS = {"ce": Teacher.cross_entropy, "kl": Teacher.kl, "lk": _lk}


class WeightedLoss(Loss):
    def __init__(self, weights: Mapping[str, float]) -> None:
        for name, weight in weights.items() or [("", 0)]:
            if name not in TERMS:
                raise SpecdecError(
                    f"Unknown train.loss {name!r}. Choose from {', '.join(TERMS)}, or weigh them "
                    "as in 'train.loss={ce:0.1,kl:1}'."
                )
            check_number(f"train.loss.{name}", weight, 1e-9, 1e9)
        self._weights = weights

    def __call__(self, logits: mx.array, teacher: Teacher) -> mx.array:
        first, *rest = (w * TERMS[name](teacher, logits) for name, w in self._weights.items())
        return sum(rest, first)


def find_loss(loss: object) -> Loss:
    if isinstance(loss, Loss):
        return loss
    return WeightedLoss(loss if isinstance(loss, Mapping) else {str(loss): 1.0})
