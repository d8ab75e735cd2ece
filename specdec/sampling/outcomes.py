"""Goes through every outcome of a function of random choices, for exact proofs."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Script = tuple[int, ...]

FEW = 16  # a pick among so many tokens is always gone through one by one


class ScriptedRng:
    """Follows a list of choices, takes the first option after them, and notes the others."""

    def __init__(self, script: Script, others: list[Script], greedy: bool) -> None:
        self.prob, self._made = 1.0, 0
        self._script, self._others, self._greedy = script, others, greedy
        self.stand_ins: dict[int, np.ndarray] = {}  # each with the distribution that it stands for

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


class LumpingRng(ScriptedRng):
    """For a real vocabulary. A pick gives one of the `named` tokens, or one stand-in for all the
    rest: the heaviest of them, or else the lightest. That is exact for a function which only
    hands such a token on."""

    def __init__(
        self, script: Script, others: list[Script], greedy: bool, named: Sequence[int], heavy: bool
    ) -> None:
        super().__init__(script, others, greedy)
        self._named, self._heavy = named, heavy

    def pick(self, weights: np.ndarray) -> int:
        if self._greedy or np.count_nonzero(weights) <= FEW + len(self._named):
            return super().pick(weights)
        named = sorted({token for token in self._named if token < len(weights)})
        rest = np.array(weights, np.float64)
        rest[named] = 0
        if (choice := self._choose(np.append(weights[named], rest.sum()))) < len(named):
            return named[choice]
        free = np.where(rest > 0, rest if self._heavy else -rest, -np.inf)
        free[[token for token in self.stand_ins if token < len(free)]] = -np.inf
        self.stand_ins[token := int(free.argmax())] = rest / rest.sum()
        return token


def outcomes(
    run: Callable[[ScriptedRng], T],
    greedy: bool = False,
    make_rng: Callable[[Script, list[Script], bool], ScriptedRng] = ScriptedRng,
) -> Iterator[tuple[float, T]]:
    """Every way that `run` can go, with its probability."""
    scripts: list[Script] = [()]
    while scripts:
        result = run(rng := make_rng(scripts.pop(), scripts, greedy))
        yield rng.prob, result
