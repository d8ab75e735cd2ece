"""specdec, behind the same interface as its peers."""

from collections.abc import Mapping, Sequence

import numpy as np

from specdec import Drafter, Gate, Target
from specdec.engine import Engine, Request


class Specdec:
    settings: Mapping[str, Sequence[str]] = {"headline": [""]}

    def __init__(self, target: Target, drafter: Drafter | None = None, gate: Gate | None = None):
        self._target, self.nbytes = target, target.network.nbytes
        self._engines = {"plain": Engine(target), "headline": Engine(target, drafter, gate)}

    def logits(self, tokens: list[int]) -> np.ndarray:
        return np.array(self._target.logits(tokens))

    def decode(self, prompt: list[int], most: int, mode: str, setting: str) -> tuple[int, float]:
        (result,) = self._engines[mode].generate([Request(prompt, most)])
        return len(result.tokens) - 1, result.decode_seconds
