"""How the cost gate prices a static draft, which it may run or leave idle, but never cut."""

import math
from collections.abc import Sequence

from specdec.gates.estimate import DECAY, PRIOR, PRIOR_WEIGHT
from specdec.speculation import Situation

SHORTEST_WAIT = 4  # plain steps before a draft that did not pay is tried again


class StaticEstimate:
    """Running means of one sequence's static drafts: their rows, and their accepted tokens."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows: float = rows
        self.accepted = sum(PRIOR**depth for depth in range(1, width + 1))
        self._width, self._deepest = width, 0
        self._rounds = 0.0  # the weight of those that were verified
        self._prior_weight = PRIOR_WEIGHT
        self._idle = 0  # rounds since one was
        self._is_pending = False

    def expect(self, rows: int, depth: int) -> None:
        """Notes a draft that is about to be verified."""
        self._rounds, self._prior_weight = self._rounds * DECAY + 1, self._prior_weight * DECAY
        self.rows += (rows - self.rows) / self._rounds
        self._deepest, self._is_pending = max(self._deepest, depth), True

    def learn(self, accepted: int) -> None:
        if self._is_pending:
            self.accepted += (accepted - self.accepted) / (self._rounds + self._prior_weight)
        self._idle, self._is_pending = 0 if self._is_pending else self._idle + 1, False

    def saving(self, step: float, row_ms: float) -> float:
        """Milliseconds saved on each token, against plain steps of `step`. It may be negative."""
        return step - (step + self.rows * row_ms) / (1 + self.accepted)

    def is_worth_a_try(self, step: float, row_ms: float, share: float) -> bool:
        """Whether a perfect draft would pay, and a wrong one add at most `share` to the plain
        steps since the last."""
        cost = self.rows * row_ms
        could_pay = cost < step * (self._deepest or self._width)
        return could_pay and self._idle >= SHORTEST_WAIT and cost <= share * step * self._idle


def static_prices(
    situation: Situation, estimates: Sequence[StaticEstimate], width: int
) -> tuple[float, float]:
    """The milliseconds of a plain token, and of a draft's row if all these drafts run.

    A row's price includes its share of the drafting.
    """
    candidates, prices = situation.candidates, situation.prices
    assert prices is not None
    context = sum(candidate.context for candidate in candidates) // len(candidates)
    plain_rows = len(candidates) + situation.prompt_rows
    rows = max(1, math.ceil(sum(estimate.rows for estimate in estimates)))
    added = prices.verify(plain_rows + rows, context) - prices.verify(plain_rows, context)
    # A table of whole rounds prices the drafting by the rows too.
    drafting = prices.draft(rows if prices.whole_rounds else width, context, len(estimates))
    return prices.verify(len(candidates), context) / len(candidates), (added + drafting) / rows
