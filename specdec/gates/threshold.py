"""Cuts a draft before its first token of low confidence."""

from specdec.errors import check_number
from specdec.speculation import Features, Gate, Situation


class ThresholdGate(Gate):
    """With a drafter that reports no confidence, it is a fixed gate."""

    def __init__(self, width: int = 8, threshold: float = 0.4) -> None:
        super().__init__(width)
        check_number("gate.threshold", threshold, 0, 1)
        self._threshold = threshold

    @property
    def name(self) -> str:
        return f"threshold {self._threshold:g}"

    def plan(self, situation: Situation) -> list[int]:
        return [candidate.limit for candidate in situation.candidates]

    def goes_on(self, state: None, features: Features) -> bool:
        return features.get("confidence", [1.0])[-1] >= self._threshold

    def keep(self, state: None, drafted: int, features: Features) -> int:
        values = enumerate(features.get("confidence", ()))
        return next((i for i, confidence in values if confidence < self._threshold), drafted)
