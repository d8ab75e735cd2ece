"""The acceptance rules as plain functions of two laws.

`p` has the target's law after the anchor and after each draft token. `q` has the law that each
draft token was drawn from. Each rule returns the accepted tokens, and then one more.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

Laws = Sequence[np.ndarray] | np.ndarray
TYPICAL_CEILING, TYPICAL_SHARE = 0.09, 0.3  # Medusa's epsilon and delta


class Luck(Protocol):
    """A rule's randomness. A proof replaces it with one that goes through every outcome."""

    def passes(self, probability: float) -> bool: ...

    def pick(self, weights: np.ndarray) -> int: ...


LawRule = Callable[[Laws, Laws, Sequence[int], Luck], list[int]]


def ratio(p: Laws, q: Laws, draft: Sequence[int], luck: Luck) -> list[int]:
    """Leviathan et al. and Chen et al.: a token stands with the chance p / q."""
    for i, token in enumerate(draft):
        if not luck.passes(_odds(p[i], q[i], token)):
            return [*draft[:i], luck.pick(_excess(p[i], q[i]))]
    return [*draft, luck.pick(p[len(draft)])]


def block(p: Laws, q: Laws, draft: Sequence[int], luck: Luck) -> list[int]:
    """Sun et al.: every start of the draft gets a chance, and the longest that passes stands."""
    weights = [1.0]
    for i, token in enumerate(draft):
        weights.append(min(1.0, weights[-1] * _odds(p[i], q[i], token)))
    if luck.passes(weights[-1]):
        return [*draft, luck.pick(p[len(draft)])]
    for i in range(len(draft) - 1, 0, -1):
        excess = np.maximum(weights[i] * p[i] - q[i], 0)
        mass = float(excess.sum())
        if mass and luck.passes(mass / (mass + 1 - weights[i])):
            return [*draft[:i], luck.pick(excess)]
    return [luck.pick(_excess(p[0], q[0]))]


def typical(p: Laws, q: Laws, draft: Sequence[int], luck: Luck) -> list[int]:
    """Medusa's, and lossy: any token that is likely enough stands."""
    count = next((i for i, t in enumerate(draft) if p[i][t] <= _typical_floor(p[i])), len(draft))
    return [*draft[:count], luck.pick(p[count])]


def typical_departure(p: np.ndarray, q: np.ndarray) -> float:
    """The total variation between `p` and the law of what `typical` emits at that position."""
    standing = np.where(p > _typical_floor(p), q, 0)
    return float(np.abs(standing - standing.sum() * p).sum() / 2)


def _typical_floor(p: np.ndarray) -> float:
    likely = p[p > 0]
    return min(TYPICAL_CEILING, TYPICAL_SHARE * float(np.exp(likely @ np.log(likely))))


def _odds(p: np.ndarray, q: np.ndarray, token: int) -> float:
    return float(p[token]) / float(q[token]) if q[token] else float(p[token] > 0)


def _excess(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    excess = np.maximum(p - q, 0)
    return excess if excess.any() else p  # only rounding can reject a token when p equals q
