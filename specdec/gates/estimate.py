"""What the cost gate learns of a drafter during one sequence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

PRIOR, PRIOR_WEIGHT = 0.7, 4.0  # the acceptance assumed at first, and in how many trials
LASTING_SHARE = 1 / 8  # the prior never decays below this share of its weight
POOLED_WEIGHT = 12.0  # the pooled acceptance counts as this many trials at each position
DECAY = 0.97  # a draft's weight after each later one
LEARNING_RATE = 0.15  # the calibration moves at this rate
EDGE = 1e-4  # keeps the odds finite, so that a drafter that is sure and wrong can be corrected


class Prior(NamedTuple):
    """What is assumed of a drafter when a sequence starts."""

    acceptance: float = PRIOR
    weight: float = PRIOR_WEIGHT  # in trials
    odds: float = 1.0
    # For each position: its acceptance over that of all, and in how many trials that was seen.
    shape: Sequence[tuple[float, float]] = ()


class Estimate:
    """The probability that a draft token is accepted, given that those before it were.

    A draft's trials end at its first miss. One that is accepted whole therefore adds no failure,
    and the estimate does not depend on the width.
    """

    def __init__(self, width: int, prior: Prior) -> None:
        self._right, self._tried = [0.0] * width, [0.0] * width  # by position
        self._prior, self._prior_weight = prior, prior.weight
        self._shape = [*prior.shape, *[(1.0, 0.0)] * width][:width]
        self.odds = prior.odds  # the calibration: a factor on the odds of the drafter's confidence
        self.tried, self.right = [0] * width, [0] * width  # the same counts, with no decay
        self._settle(prior.acceptance)

    def learn(self, tried: int, right: int, confidences: Sequence[float], age: int = 1) -> None:
        """`age` is how many drafts' worth the earlier counts should fade."""
        for i, confidence in enumerate(confidences[:tried]):
            self.odds *= math.exp(LEARNING_RATE * ((i < right) - self.calibrated(confidence)))
        weight = DECAY**age
        hits = self._right = [count * weight for count in self._right]
        trials = self._tried = [count * weight for count in self._tried]
        for i in range(min(tried, len(trials))):
            hits[i] += i < right
            trials[i] += 1
            self.right[i] += i < right
            self.tried[i] += 1
        lasting = LASTING_SHARE * self._prior.weight
        prior = self._prior_weight = max(lasting, self._prior_weight * weight)
        self._settle((sum(hits) + self._prior.acceptance * prior) / (sum(trials) + prior))

    def _settle(self, pooled: float) -> None:
        self.acceptance = pooled  # the rate over all the positions together
        self.probs: list[float] = []  # by position
        for hits, trials, (ratio, seen) in zip(self._right, self._tried, self._shape, strict=True):
            lent = POOLED_WEIGHT + seen
            self.probs.append((hits + lent * min(1.0, pooled * ratio)) / (trials + lent))

    def calibrated(self, confidence: float) -> float:
        sure = (confidence if confidence < 1 - EDGE else 1 - EDGE) if confidence > EDGE else EDGE
        return sure * self.odds / (sure * self.odds + 1 - sure)

    def path_probs(
        self, confidences: Sequence[float], parents: Sequence[float] | None
    ) -> list[float]:
        """Each node's probability of being emitted."""
        path_probs, calibrated = [1.0], self.calibrated
        if parents is None:
            for confidence in confidences:
                path_probs.append(path_probs[-1] * calibrated(confidence))
            return path_probs[1:]
        rest: dict[float, float] = {}  # by parent: what calibrating its first child leaves others
        for confidence, parent in zip(confidences, parents, strict=True):
            if parent in rest:
                prob = confidence * rest[parent]
            else:
                prob = calibrated(confidence)
                rest[parent] = (1 - prob) / max(1 - confidence, EDGE)
            path_probs.append(path_probs[int(parent) + 1] * prob)
        return path_probs[1:]
