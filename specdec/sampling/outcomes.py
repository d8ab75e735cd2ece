"""Goes through every outcome of a function of random choices, for exact proofs."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from specdec.sampling.rejection import Rng

T = TypeVar("T")
Script = tuple[int, ...]


class ScriptedRng:
    """Follows a list of choices, takes the first option after them, and notes the others."""

    def __init__(self, script: Script, others: list[Script], greedy: bool) -> None:
        self.prob, self._made = 1.0, 0
        self._script, self._others, self._greedy = script, others, greedy

    def passes(self, probability: float) -> bool:
        return bool(self._choose(np.array([1 - probability, probability]).clip(0, 1)))

    def pick(self, weights: np.ndarray) -> int:
        return int(np.argmax(weights)) if self._greedy else self._choose(weights)

    def _choose(self, weights: np.ndarray) -> int:
        if self._made == len(self._script):
            first, *rest = np.flatnonzero(weights).tolist()
            self._others += [(*self._script, option) for option in rest]
            self._script += (first,)
        choice, self._made = self._script[self._made], self._made + 1
        self.prob *= float(weights[choice] / weights.sum())
        return choice


def outcomes(run: Callable[[Rng], T], greedy: bool = False) -> Iterator[tuple[float, T]]:
    """Every way that `run` can go, with its probability."""
    scripts: list[Script] = [()]
    while scripts:
        result = run(rng := ScriptedRng(scripts.pop(), scripts, greedy))
        yield rng.prob, result
