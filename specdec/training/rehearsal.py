"""Runs a drafter along a finished answer, with the calls that the engine would make."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import mlx.core as mx
import numpy as np

from specdec.engine import DraftContext, Drafter, Features
from specdec.learned.batch import Example
from specdec.sampling import Draws, Sampler, Sampling
from specdec.target import Target

TOGETHER = 16  # sequences


class Rehearsal:
    def __init__(
        self,
        drafter: Drafter,
        target: Target,
        example: Example,
        sampler: Sampler | None = None,
        goes_on: Callable[[Features], bool] | None = None,
    ) -> None:
        self._drafter, self.example, self._reported = drafter, example, 0
        length = example.prompt_length
        self.tokens, self._known = list(example.tokens[: length + 1]), length + 1
        draws = Draws.for_sequence(0, None, example.tokens[:length])
        sampler = sampler or Sampler(target.kernels, Sampling(), draws)
        self._state = drafter.start(
            DraftContext(self.tokens, length, sampler, self.answer, goes_on)
        )

    @property
    def answer(self) -> Sequence[int]:
        return self.example.tokens[self.example.prompt_length :]

    @property
    def future(self) -> Sequence[int]:
        return self.example.tokens[self._known :]

    @property
    def is_intact(self) -> bool:
        return self.tokens == list(self.example.tokens[: self._known])

    def advance(self, count: int) -> None:
        self.tokens += self.future[:count]
        self._known = len(self.tokens)

    def catch_up(self) -> object:
        """Commits the rows before the anchor, and returns the state to propose from."""
        rows = slice(self._reported, len(self.tokens) - 1)
        taps = {tap: self.example.taps[tap][rows] for tap in self._drafter.taps}
        self._drafter.commit(self._state, self.tokens[rows], taps)
        self._reported = rows.stop
        return self._state


@dataclass(frozen=True)
class Acceptance:
    by_position: list[float | None]  # given that the earlier positions were accepted
    tokens_per_round: float
    by_category: dict[str, float]  # tokens a round


def measure_acceptance(
    drafter: Drafter, target: Target, examples: Sequence[Example], width: int
) -> Acceptance:
    """What greedy drafts at a fixed width would score live."""
    tried, passed = np.zeros(width, int), np.zeros(width, int)
    tokens: Counter[str] = Counter()
    rounds: Counter[str] = Counter()
    for first in range(0, len(examples), TOGETHER):
        group = range(first, min(first + TOGETHER, len(examples)))
        live = [Rehearsal(drafter, target, examples[i]) for i in group]
        while live := [rehearsal for rehearsal in live if rehearsal.future]:
            drafts = drafter.propose_batch([r.catch_up() for r in live], [width] * len(live))
            mx.eval([draft.tokens for draft in drafts])
            for rehearsal, draft in zip(live, drafts, strict=True):
                future, category = rehearsal.future, rehearsal.example.category
                right = [
                    a == b for a, b in zip(np.asarray(draft.tokens)[:width], future, strict=False)
                ]
                accepted = len(list(takewhile(bool, right)))
                tried[: min(accepted + 1, len(right))] += 1
                passed[:accepted] += 1
                tokens[category] += min(accepted + 1, len(future))
                rounds[category] += 1
                rehearsal.advance(accepted + 1)
    return Acceptance(
        [round(int(p) / int(t), 4) if t else None for p, t in zip(passed, tried, strict=True)],
        round(tokens.total() / rounds.total(), 4),
        {name: round(tokens[name] / rounds[name], 4) for name in sorted(rounds)},
    )
