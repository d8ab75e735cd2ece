"""What the cost gate learns of a drafter during one sequence."""

import math
from collections.abc import Sequence

PRIOR, PRIOR_WEIGHT = 0.7, 4.0  # the acceptance assumed at first, and in how many trials
LASTING_WEIGHT = 0.5  # the prior's weight never decays below this
POOLED_WEIGHT = 12.0  # the pooled acceptance counts as this many trials at each position
DECAY = 0.97  # a draft's weight after each later one
LEARNING_RATE = 0.15  # the calibration moves at this rate
EDGE = 1e-4  # keeps the odds finite, so that a drafter that is sure and wrong can be corrected


class Estimate:
    """The probability that a draft token is accepted, given that those before it were.

    A draft's trials end at its first miss. One that is accepted whole therefore adds no failure,
    and the estimate does not depend on the width.
    """

    def __init__(self, width: int) -> None:
        self._right, self._tried = [0.0] * width, [0.0] * width  # by position
        self._prior_weight = PRIOR_WEIGHT
        self._odds = 1.0  # the calibration: a factor on the odds of the drafter's confidence
        self.acceptance = PRIOR  # the rate over all the positions together
        self.probs = [PRIOR] * width  # by position

    def learn(self, tried: int, right: int, confidences: Sequence[float], age: int = 1) -> None:
        """`age` is how many drafts' worth the earlier counts should fade."""
        for i, confidence in enumerate(confidences[:tried]):
            self._odds *= math.exp(LEARNING_RATE * ((i < right) - self.calibrated(confidence)))
        weight = DECAY**age
        hits = self._right = [count * weight for count in self._right]
        trials = self._tried = [count * weight for count in self._tried]
        for i in range(min(tried, len(trials))):
            hits[i] += i < right
            trials[i] += 1
        prior = self._prior_weight = max(LASTING_WEIGHT, self._prior_weight * weight)
        pooled = (sum(hits) + PRIOR * prior) / (sum(trials) + prior)
        self.acceptance, lent = pooled, POOLED_WEIGHT * pooled
        self.probs = [(hits[i] + lent) / (trials[i] + POOLED_WEIGHT) for i in range(len(hits))]

    def calibrated(self, confidence: float) -> float:
        sure = (confidence if confidence < 1 - EDGE else 1 - EDGE) if confidence > EDGE else EDGE
        return sure * self._odds / (sure * self._odds + 1 - sure)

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
