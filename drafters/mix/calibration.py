"""From the confidences of a mix's parts to the probability that a token is accepted.

A part that gives a token the confidence c, and leaves r for all that it does not offer, lends it
the odds exp(a) * c**b * r**d. The parts count as independent, but for a factor exp(g) for each
further one that agrees. Siblings exclude each other, so each has its odds over 1 plus all theirs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from specdec import SpecdecError

AS_GIVEN = (0.0, 1.0, -1.0)  # a, b and d that leave a part's confidence as it is
BOUNDS = (-8.0, 8.0), (0.05, 8.0), (-4.0, 4.0)
MIN_REST = 1e-4  # keeps the odds finite
PULL = 1.0  # towards AS_GIVEN, as strong as about one verdict, for a part that seldom drafts


def part_feature(part: int) -> str:
    return f"confidence_{part + 1}"


class Calibration:
    """`values` is a, b and d for each part, and then g."""

    def __init__(self, parts: int, values: Sequence[float] | None = None) -> None:
        self.values = [*AS_GIVEN * parts, 0.0] if values is None else list(values)
        bounds = _bounds(parts)
        if len(self.values) != len(bounds) or not all(
            type(x) in (int, float) and low <= x <= high
            for x, (low, high) in zip(self.values, bounds, strict=True)
        ):
            raise SpecdecError(
                f"drafter.calibration does not fit a mix of {parts} parts. Give a trace of this "
                f"mix, or the {len(bounds)} numbers that were fitted on one."
            )

    def probs(self, siblings: Sequence[Sequence[float]]) -> list[float]:
        """From each token's confidence by part, which is 0 where that part does not offer it."""
        rests = [max(1 - sum(confidences), MIN_REST) for confidences in zip(*siblings, strict=True)]
        odds = [_odds(self.values, confidences, rests) for confidences in siblings]
        total = 1 + sum(odds)
        return [value / total for value in odds]


def fit_calibration(frame: Any, parts: int) -> Calibration:
    """The likeliest values, given a trace's frame: which sibling was accepted, or that none was."""
    from scipy.optimize import minimize  # it takes a second to import

    names = list(map(part_feature, range(parts)))
    if not set(names) <= set(frame.columns) or part_feature(parts) in frame.columns:
        raise SpecdecError(f"drafter.calibration is no trace of a mix of {parts} parts. Make one.")
    nodes = frame[frame.reached]
    by_parent = nodes.groupby(["prompt_id", "turn", "anchor", "parent"])
    confidences, group = nodes[names].to_numpy().T, by_parent.ngroup().to_numpy()
    rests = np.maximum(1 - by_parent[names].transform("sum").to_numpy().T, MIN_REST)
    start, accepted = np.array(Calibration(parts).values), nodes.accepted.to_numpy()

    def surprise(values: np.ndarray) -> float:
        odds = _odds(values, confidences, rests)
        total = np.log1p(np.bincount(group, odds)).sum() - np.log(odds[accepted] + 1e-30).sum()
        return (total + PULL * np.square(values - start).sum()) / len(odds)

    return Calibration(parts, minimize(surprise, start, bounds=_bounds(parts)).x.round(3).tolist())


def _odds(values: Any, confidences: Any, rests: Any) -> Any:
    """The odds that a token is accepted. It takes scalars, or arrays for many tokens."""
    product, offers = 1.0, 0
    for i, (confidence, rest) in enumerate(zip(confidences, rests, strict=True)):
        a, b, d = values[3 * i : 3 * i + 3]
        product = product * (1 + math.exp(a) * confidence**b * rest**d)
        offers = offers + (confidence > 0)
    return (product - 1) * math.exp(values[-1]) ** (offers - 1)


def _bounds(parts: int) -> list[tuple[float, float]]:
    return [*BOUNDS * parts, BOUNDS[0]]
