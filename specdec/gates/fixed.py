"""The same width in every round."""

from specdec.engine import Gate, Situation


class FixedGate(Gate):
    def __init__(self, width: int = 3) -> None:
        super().__init__(width)

    @property
    def name(self) -> str:
        return f"fixed {self.width}"

    def plan(self, situation: Situation) -> list[int]:
        return [candidate.limit for candidate in situation.candidates]
