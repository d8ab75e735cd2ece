"""Each width is an arm of a bandit, chosen by an upper confidence bound."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from specdec.errors import SpecdecError
from specdec.speculation import Gate, Situation


@dataclass
class Pull:
    width: int = 0
    extra_rows: int = 0  # the last static draft's rows, beyond a chain's of its depth


class BanditGate(Gate):
    """Takes the width that could give the most tokens for its price. It learns across prompts.

    A round also shows what each narrower draft would have yielded, so it counts for those arms too.
    Old rounds fade by `decay`, so that an arm which was written off is tried again.
    """

    needs_prices = True

    def __init__(self, width: int = 8, exploration: float = 0.1, decay: float = 0.998) -> None:
        super().__init__(width)
        if not all(isinstance(x, int | float) and 0 <= x <= 1 for x in (exploration, decay)):
            raise SpecdecError("gate.exploration and gate.decay must be numbers from 0 to 1.")
        self._exploration, self._decay = exploration, decay
        # For each width, the sums of: 1, tokens drafted, tokens accepted, and that squared.
        self._sums = np.zeros((width + 1, 4))

    @property
    def name(self) -> str:
        return "bandit"

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._sums = saved["sums"]

    def start(self) -> Pull:
        return Pull()

    def plan(self, situation: Situation) -> list[int]:
        candidates, prices, sums = situation.candidates, situation.prices, self._sums.tolist()
        assert prices is not None
        batch, context = len(candidates), max(candidate.context for candidate in candidates)
        rows, doubt = batch + situation.prompt_rows, self._exploration * math.log(2 + sums[0][0])
        step = prices.verify(rows, context)
        extra_rows = sum(candidate.state.extra_rows for candidate in candidates)

        def best_rate(width: int) -> float:
            rounds = sums[width][0] + 1e-9
            drafted, accepted, squared = (total / rounds for total in sums[width][1:])
            variance = max(0.0, squared - accepted**2)  # the bound is UCB-V's, of Audibert et al.
            bonus = math.sqrt(2 * variance * doubt / rounds) + width * doubt / rounds
            accepted = min(width, accepted + bonus)
            # A drafter may propose fewer tokens than it is allowed, and only those cost rows.
            used = max(drafted, accepted) / width if width else 0
            used = 1 if width and extra_rows else used  # a static draft is verified whole
            verify = step + used * (
                prices.verify(rows + batch * width + extra_rows, context) - step
            )
            return (1 + accepted) / (verify + prices.draft(width, context, batch))

        best = max(range(max(candidate.limit for candidate in candidates) + 1), key=best_rate)
        for candidate in candidates:
            candidate.state.width = min(best, candidate.limit)
        return [candidate.state.width for candidate in candidates]

    def admits(self, state: Pull, rows: int, depth: int) -> bool:
        state.extra_rows = rows - depth
        return True

    def observe(self, state: Pull, drafted: int, accepted: int) -> None:
        self._sums *= self._decay
        self._sums[: state.width + 1] += [
            (1, min(drafted, arm), min(accepted, arm), min(accepted, arm) ** 2)
            for arm in range(state.width + 1)
        ]
