"""Scores a drafter on held-out answers, with no pass of the target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specdec.learned.batch import Example
from specdec.speculation import Drafter, restoring
from specdec.speculation.cursor import propose
from specdec.speculation.forcing import TeacherForcing
from specdec.target import Target

TOGETHER = 16  # sequences drafted in one batch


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
    with restoring(drafter):
        for first in range(0, len(examples), TOGETHER):
            live = {
                TeacherForcing(drafter, target, e.tokens, e.prompt_length, e.taps): e.category
                for e in examples[first : first + TOGETHER]
            }
            while live := {forced: category for forced, category in live.items() if forced.future}:
                drafts = propose([forced.cursor for forced in live], [width] * len(live))
                for (forced, category), draft in zip(live.items(), drafts, strict=True):
                    chain, future = (
                        forced.cursor.read(draft, width, target.vocab_size),
                        forced.future,
                    )
                    accepted = len(chain.path(future))
                    tried[: min(accepted + 1, len(chain.tokens), len(future))] += 1
                    passed[:accepted] += 1
                    tokens[category] += min(accepted + 1, len(future))
                    rounds[category] += 1
                    forced.advance(accepted + 1)
    return Acceptance(
        [round(int(p) / int(t), 4) if t else None for p, t in zip(passed, tried, strict=True)],
        round(tokens.total() / rounds.total(), 4),
        {name: round(tokens[name] / rounds[name], 4) for name in sorted(rounds)},
    )
