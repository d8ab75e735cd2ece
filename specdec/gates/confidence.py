"""Uses a drafter's confidence within a round: when to stop drafting, and what to verify."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from specdec.engine import Prices

LEARNING_RATE = 0.15
FORESIGHT = 0.5  # the share of a token's chance that is assumed to be left after paying for rows
EDGE = 1e-4  # keeps the odds finite, so that a drafter that is sure and wrong can be corrected


@dataclass
class Calibration:
    """Shifts the drafter's log-odds until its confidence matches what is accepted."""

    shift: float = 0.0

    def chance(self, confidence: float) -> float:
        sure = min(confidence, 1 - EDGE) if confidence > EDGE else EDGE  # NaN counts as unsure
        return sure / (sure + (1 - sure) * math.exp(-self.shift))

    def observe(self, confidences: Sequence[float], accepted: int) -> None:
        """Of the verified tokens, those up to the first rejection were trials."""
        for i, confidence in enumerate(confidences[: accepted + 1]):
            self.shift += LEARNING_RATE * ((i < accepted) - self.chance(confidence))


class Budget:
    """One round's prices in tokens: what the same time would yield in the rounds to come."""

    def __init__(self, prices: Prices, context: int, limit: int, acceptance: float) -> None:
        verify = [prices.verify(width + 1, context) for width in range(limit + 1)]
        draft = [0.0, *(prices.draft(width, context) for width in range(1, limit + 1))]
        tokens = accumulate(acceptance**width for width in range(limit + 1))
        rate = max(n / (v + d) for n, v, d in zip(tokens, verify, draft, strict=True))
        self._verify, self._draft = [ms * rate for ms in verify], [ms * rate for ms in draft]
        self._acceptance = acceptance

    def best_count(self, chances: Sequence[float]) -> int:
        """How many of the drafted tokens are worth their rows."""
        gains = self._gains(chances)
        return gains.index(max(gains))

    def worth_a_look(self) -> int:
        """How far to draft if that must be settled first. An unsure token can be left out of the
        pass, so it need only repay its drafting."""
        pays = [
            self._draft[width] - self._draft[width - 1] < FORESIGHT * self._acceptance**width
            for width in range(1, len(self._draft))
        ]
        return [*pays, False].index(False)

    def worth_more(self, chances: Sequence[float]) -> bool:
        """Whether some longer draft, of tokens of the usual quality, beats all that is in hand."""
        drafted = len(chances)
        gains = self._gains([*chances, *[self._acceptance] * len(self._draft)])
        return any(
            gains[width] - self._draft[width] + self._draft[drafted] > max(gains[: drafted + 1])
            for width in range(drafted + 1, len(gains))
        )

    def _gains(self, chances: Sequence[float]) -> list[float]:
        expected = accumulate(accumulate(chances, mul), initial=0.0)
        return [tokens - price for tokens, price in zip(expected, self._verify, strict=False)]
