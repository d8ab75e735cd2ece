"""What the benchmark asks of an engine with one format of the target's weights."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np


class Peer(Protocol):
    nbytes: int  # of its weights
    settings: Mapping[str, Sequence[str]]  # for each mode that has any, those to choose among

    def logits(self, tokens: list[int]) -> np.ndarray:
        """(tokens, vocabulary), from an empty cache."""

    def decode(self, prompt: list[int], most: int, mode: str, setting: str) -> tuple[int, float]:
        """Greedy. Returns the tokens after the first, and their seconds. A mode may be "plain"."""
