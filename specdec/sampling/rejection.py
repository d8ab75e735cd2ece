"""The base of every acceptance rule, and those for chains, as functions of p and q."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from specdec.options.plugins import Plugin


class Rng(Protocol):
    """A rule's only randomness. `check_gate` gives one that goes through every outcome."""

    def passes(self, probability: float) -> bool: ...

    def pick(self, weights: np.ndarray) -> int:
        """A token, by weights that need not sum to 1. At temperature 0, the heaviest."""


class AcceptRule(Plugin, ABC):
    """Decides how much of a chain of draft tokens stands."""

    lossy = False  # say so unless `check_gate` proves the rule
    when_greedy = False  # it is also called at temperature 0, where p is the plain softmax

    name: str  # labels results; by default the class's

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @abstractmethod
    def accept(self, p: np.ndarray, q: np.ndarray, draft: Sequence[int], rng: Rng) -> list[int]:
        """The start of `draft` that stands, and then one more token.

        Args:
            p: (draft + 1, vocabulary), the target's probabilities after the anchor and each token.
            q: (draft, vocabulary), those that each draft token was drawn from.
        """

    def notes(self, p: np.ndarray, q: np.ndarray, emitted: Sequence[int]) -> Mapping[str, float]:
        """Values to record with the round, each as a column."""
        return {}

    def compares_probs(self, greedy: bool) -> bool:
        """If not, the engine matches draws, and the text is that of plain decoding."""
        return self.when_greedy or not greedy


class Match(AcceptRule):
    """The target draws every position itself, and a draft token stands if it equals that draw."""

    name = "match"

    def accept(self, p: np.ndarray, q: np.ndarray, draft: Sequence[int], rng: Rng) -> list[int]:
        emitted = [rng.pick(p[0])]
        while emitted == list(draft[: len(emitted)]):
            emitted.append(rng.pick(p[len(emitted)]))
        return emitted

    def compares_probs(self, greedy: bool) -> bool:
        return False  # the engine draws on the device, with noise that the drafter shares


class Ratio(AcceptRule):
    """Leviathan et al. and Chen et al.: a token stands with the chance p / q."""

    name = "ratio"

    def accept(self, p: np.ndarray, q: np.ndarray, draft: Sequence[int], rng: Rng) -> list[int]:
        for i, token in enumerate(draft):
            if not rng.passes(_odds(p[i], q[i], token)):
                return [*draft[:i], rng.pick(_residual(p[i], q[i]))]
        return [*draft, rng.pick(p[len(draft)])]


class Block(AcceptRule):
    """Sun et al.: every start of the draft gets a chance, and the longest that passes stands."""

    name = "block"

    def accept(self, p: np.ndarray, q: np.ndarray, draft: Sequence[int], rng: Rng) -> list[int]:
        weights = [1.0]
        for i, token in enumerate(draft):
            weights.append(min(1.0, weights[-1] * _odds(p[i], q[i], token)))
        if rng.passes(weights[-1]):
            return [*draft, rng.pick(p[len(draft)])]
        for i in range(len(draft) - 1, 0, -1):
            residual = np.maximum(weights[i] * p[i] - q[i], 0)
            mass = float(residual.sum())
            if mass and rng.passes(mass / (mass + 1 - weights[i])):
                return [*draft[:i], rng.pick(residual)]
        return [rng.pick(_residual(p[0], q[0]))]


def _odds(p: np.ndarray, q: np.ndarray, token: int) -> float:
    return float(p[token]) / float(q[token]) if q[token] else float(p[token] > 0)


def _residual(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    residual = np.maximum(p - q, 0)
    return residual if residual.any() else p  # only rounding can reject a token when p equals q
