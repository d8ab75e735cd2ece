"""The prices of a round for a sequence that decodes alone."""

from collections.abc import Sequence

from specdec.speculation import Prices

FORESIGHT = 0.5  # the share of a token's expected gain left after paying to verify it
SECOND_CHOICE = 0.35  # the assumed share of misses in which the second choice is right
NEARLY_FREE = 0.01  # drafting that costs under this share of a plain step counts as free


class Budget:
    """Weighs expected tokens against time, at the planned width's rate of tokens a millisecond.

    A token's `reach` is the chance that it and all before it are accepted.
    """

    def __init__(self, prices: Prices, context: int, width: int, nodes: int) -> None:
        self.prices, self.context = prices, context
        self._verify = [prices.verify(rows + 1, context) for rows in range(max(width, nodes) + 1)]
        self._draft = [0.0, *(prices.draft(depth, context) for depth in range(1, width + 1))]
        self.drafts_for_free = self._draft[-1] < NEARLY_FREE * self._verify[0]
        self.charges_for_empty_drafts = not (self.drafts_for_free or prices.whole_rounds)
        self.could_pay = self.plan([1.0] * width) > 0

    def plan(self, chances: Sequence[float]) -> int:
        """The best width, given each position's chance of acceptance. Sets the round's rate."""
        verify, draft, best, reach, tokens = self._verify, self._draft, 0, 1.0, 1.0
        rate = 1 / verify[0]
        for width, chance in enumerate(chances, start=1):
            reach *= chance
            tokens += reach
            if tokens > rate * (verify[width] + draft[width]):
                best, rate = width, tokens / (verify[width] + draft[width])
        self._chances, self._best, self._rate = chances, best, rate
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
        worth = SECOND_CHOICE * (1 - self._chances[0]) / self._rate
        return any(
            verify[rows] - verify[best] < worth * min(rows - best, 3)
            for rows in range(best + 1, len(verify))
        )

    def worth_a_look(self) -> int:
        """The width for a drafter that cannot be stopped between steps. An unsure token can be
        left out of the pass, so it need only repay its drafting."""
        reach, draft = FORESIGHT, self._draft
        for width, chance in enumerate(self._chances):
            reach *= chance
            if (draft[width + 1] - draft[width]) * self._rate >= reach:
                return width
        return len(self._chances)

    def best_count(self, reach: Sequence[float]) -> int:
        """How many of the drafted nodes are worth their rows."""
        verify, rate, tokens = self._verify, self._rate, 0.0
        best, most = 0, -rate * verify[0]
        for count, chance in enumerate(reach, start=1):
            tokens += chance
            if tokens - rate * verify[count] > most:
                best, most = count, tokens - rate * verify[count]
        return best

    def worth_more(self, reach: Sequence[float]) -> bool:
        """Whether drafting on, at the usual acceptance, beats verifying the draft so far."""
        verify, draft, rate, drafted = self._verify, self._draft, self._rate, len(reach)
        count = self.best_count(reach)
        in_hand = sum(reach[:count]) - rate * (verify[count] + draft[drafted])
        tokens, last = sum(reach), reach[-1]
        for width, chance in enumerate(self._chances[drafted:], start=drafted + 1):
            last *= chance
            tokens += last
            if tokens - rate * (verify[width] + draft[width]) > in_hand:
                return True
        return False
