"""What the cost gate learns across prompts: how long answers are, and how drafts fare in them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from specdec.gates.estimate import POOLED_WEIGHT, PRIOR, PRIOR_WEIGHT, Prior

SHORT_ANSWER = 32  # with no evidence, an answer goes on for this many tokens plus its length so far
FADE = 0.95  # an answer's drafts lose this much of their weight with each later answer
HALF_TRUSTED = 3  # trials at which an answer's acceptance gets half of the full weight
DEFAULT_WEIGHT = 0.3  # the default prior counts as this share of an answer
UNTRIED_WEIGHT = 0.25  # and as this much more, for each answer since the last with a trial
MAX_WEIGHT = 64.0  # the earlier answers never count as more trials than this


class Answer(NamedTuple):
    prompt: int  # tokens
    length: int
    is_whole: bool  # whether it came to its own end, and was not cut off
    tried: Sequence[int]  # by position, the draft tokens that were judged
    right: Sequence[int]
    odds: float  # the calibration that it ended with


class History:
    """The latest answers, the oldest first."""

    def __init__(self, answers: Iterable[Answer] = ()) -> None:
        self.answers = list(answers)
        self.prior = _fit_prior(self.answers)

    def tokens_to_come(self, prompt: int, emitted: int, room: int) -> float:
        """The mean rest of the answers that got this far, of which at most `room` counts.

        An answer weighs by how near its prompt's length is to this one's, since that tells tasks
        apart. One that was cut off goes on from there as an answer with no evidence does.
        """
        total, weights = float(min(room, SHORT_ANSWER + emitted)), 1.0
        for answer in self.answers:
            length = answer.length if answer.is_whole else 2 * answer.length + SHORT_ANSWER
            if answer.length > emitted:
                weight = min(prompt, answer.prompt) / max(prompt, answer.prompt)
                total += weight * min(room, length - emitted)
                weights += weight
        return total / weights


def _fit_prior(answers: list[Answer]) -> Prior:
    """A beta distribution with the mean and the variance of the answers' acceptance.

    Answers with no trial count for the default, so a drafter that was left idle is tried again.
    """
    judged = [answer for answer in answers if any(answer.tried)]
    if not judged:
        return Prior()
    ages = len(answers) - 1 - np.flatnonzero([any(answer.tried) for answer in answers])
    default = DEFAULT_WEIGHT + UNTRIED_WEIGHT * ages[-1]
    tried, right = np.array([(a.tried, a.right) for a in judged]).swapaxes(0, 1)  # (answers, width)
    trials = tried.sum(axis=1)
    rates = right.sum(axis=1) / trials
    weights = FADE**ages * trials / (trials + HALF_TRUSTED)
    total = default + weights.sum()

    mean = (default * PRIOR + weights @ rates) / total
    # The variance is in units of one trial's. Chance alone gives an answer 1 / trials of that.
    spread = weights @ ((rates - mean) ** 2 / (mean * (1 - mean)) - 1 / trials)
    variance = (max(0.0, spread) + default / PRIOR_WEIGHT) / total
    weight = np.clip(1 / variance, PRIOR_WEIGHT, MAX_WEIGHT)
    odds = np.exp(weights @ np.log([answer.odds for answer in judged]) / total)
    # Each position's hits, over those that its answers' own rates would have given it.
    ratios = (right.sum(axis=0) + POOLED_WEIGHT) / (rates @ tried + POOLED_WEIGHT)
    shape = zip(ratios.tolist(), np.minimum(tried.sum(axis=0), MAX_WEIGHT).tolist(), strict=True)
    return Prior(float(mean), float(weight), float(odds), list(shape))
