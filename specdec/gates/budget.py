"""The prices of a round for a sequence that decodes alone."""

import math
from collections.abc import Sequence

from specdec.speculation import Prices

FORESIGHT = 0.5  # the share of a token's expected gain left after paying to verify it
SECOND_CHOICE = 0.35  # the assumed share of misses in which the second choice is right
NEARLY_FREE = 0.01  # drafting that costs under this share of a plain step counts as free


class Budget:
    """Weighs expected tokens against time, at the planned width's rate of tokens a millisecond.

    A token's path probability is the probability that it and all before it are accepted.
    """

    def __init__(self, prices: Prices, context: int, width: int, nodes: int) -> None:
        self.prices, self.context = prices, context
        self._verify = [prices.verify(rows + 1, context) for rows in range(max(width, nodes) + 1)]
        self._draft = [0.0, *(prices.draft(depth, context) for depth in range(1, width + 1))]
        self.drafts_for_free = self._draft[-1] < NEARLY_FREE * self._verify[0]
        self.charges_for_empty_drafts = not (self.drafts_for_free or prices.whole_rounds)
        self._branch_ms: dict[int, float] = {}  # the least that a branch's row adds, by width
        self.could_pay = self.plan([1.0] * width) > 0

    def plan(self, probs: Sequence[float]) -> int:
        """The best width, given each position's acceptance rate. Sets the round's rate."""
        verify, draft, best, path_prob, tokens = self._verify, self._draft, 0, 1.0, 1.0
        rate = 1 / verify[0]
        for width, prob in enumerate(probs, start=1):
            path_prob *= prob
            tokens += path_prob
            if tokens > rate * (verify[width] + draft[width]):
                best, rate = width, tokens / (verify[width] + draft[width])
        self._probs, self._best, self._rate = probs, best, rate
        return best

    @property
    def step(self) -> float:
        return self._verify[0]

    @property
    def saving(self) -> float:
        """Milliseconds saved on each token at the planned width, against plain decoding."""
        return self.step - 1 / self._rate

    def has_room_for_branches(self) -> bool:
        """Whether some rows past the best chain's cost less than a second choice would bring."""
        best, verify = self._best, self._verify
        if best not in self._branch_ms:
            wider = range(best + 1, len(verify))
            added = ((verify[rows] - verify[best]) / min(rows - best, 3) for rows in wider)
            self._branch_ms[best] = min(added, default=math.inf)
        return self._branch_ms[best] < SECOND_CHOICE * (1 - self._probs[0]) / self._rate

    def worth_a_look(self) -> int:
        """The width for a drafter that cannot be stopped between steps. An unsure token can be
        left out of the pass, so it need only repay its drafting."""
        path_prob, draft = FORESIGHT, self._draft
        for width, prob in enumerate(self._probs):
            path_prob *= prob
            if (draft[width + 1] - draft[width]) * self._rate >= path_prob:
                return width
        return len(self._probs)

    def best_count(self, path_probs: Sequence[float]) -> int:
        """How many of the drafted nodes are worth their rows."""
        verify, rate, tokens = self._verify, self._rate, 0.0
        best, best_gain = 0, -rate * verify[0]
        for count, prob in enumerate(path_probs, start=1):
            tokens += prob
            if tokens - rate * verify[count] > best_gain:
                best, best_gain = count, tokens - rate * verify[count]
        return best

    def worth_more(self, path_probs: Sequence[float]) -> bool:
        """Whether drafting on, at the usual acceptance, beats verifying the draft so far."""
        verify, draft, rate, drafted = self._verify, self._draft, self._rate, len(path_probs)
        count = self.best_count(path_probs)
        in_hand = sum(path_probs[:count]) - rate * (verify[count] + draft[drafted])
        tokens, last = sum(path_probs), path_probs[-1]
        for width, prob in enumerate(self._probs[drafted:], start=drafted + 1):
            last *= prob
            tokens += last
            if tokens - rate * (verify[width] + draft[width]) > in_hand:
                return True
        return False
