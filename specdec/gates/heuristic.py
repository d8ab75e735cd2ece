"""transformers' schedule: two wider after a draft that is accepted whole, else one narrower."""

from dataclasses import dataclass

from specdec.errors import check_integer
from specdec.speculation import MAX_WIDTH, Gate, Situation


@dataclass
class State:
    width: int


class HeuristicGate(Gate):
    """Starts at `first`, and follows how each sequence's last draft fared."""

    def __init__(self, width: int = 8, first: int = 5) -> None:
        super().__init__(width)
        check_integer("gate.first", first, 1, MAX_WIDTH)
        self._first = first

    @property
    def name(self) -> str:
        return "heuristic"

    def start(self) -> State:
        return State(min(self._first, self.width))

    def plan(self, situation: Situation) -> list[int]:
        return [candidate.state.width for candidate in situation.candidates]

    def observe(self, state: State, drafted: int, accepted: int) -> None:
        if drafted:
            state.width = max(1, min(state.width + (2 if accepted == drafted else -1), self.width))
