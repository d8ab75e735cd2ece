"""The same width in every round."""

from specdec.errors import SpecdecError, check_integer
from specdec.speculation import MAX_BEAM, MAX_WIDTH, Gate, Situation


class FixedGate(Gate):
    """With `nodes`, it verifies a tree of up to that many, `width` deep."""

    def __init__(self, width: int = 3, nodes: int = 0, beam: int = 4) -> None:
        super().__init__(width)
        check_integer("gate.nodes", nodes, 0, MAX_WIDTH)
        check_integer("gate.beam", beam, 1, MAX_BEAM)
        self._tree = nodes, beam

    @property
    def name(self) -> str:
        return f"fixed {self.width}" + (f", tree of {self._tree[0]}" if self._tree[0] else "")

    def plan(self, situation: Situation) -> list[int]:
        return [candidate.limit for candidate in situation.candidates]

    def tree(self, state: None) -> tuple[int, int]:
        return self._tree

    def admits(self, state: None, rows: int, depth: int) -> bool:
        if 0 < self._tree[0] < rows:
            raise SpecdecError(
                f"The drafter's static draft has {rows} rows, and cannot be cut to "
                f"gate.nodes={self._tree[0]}. Leave gate.nodes out."
            )
        return True
