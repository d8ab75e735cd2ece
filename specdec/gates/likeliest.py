"""The trees of EAGLE-2 and DDTree: a fixed number of the drafter's likeliest paths."""

from specdec.errors import SpecdecError
from specdec.speculation import Branching, Gate, Situation


class LikeliestGate(Gate):
    """A path's value is the product of its confidences. At each depth the `top_k` nodes of the
    highest value each get `top_k` children. The `nodes` of the highest value are verified."""

    def __init__(self, width: int, nodes: int, top_k: int) -> None:
        super().__init__(width)
        for name, size in {"nodes": nodes, "top_k": top_k}.items():
            if type(size) is not int or not 1 <= size <= 255:
                raise SpecdecError(
                    f"gate.{name} must be a whole number from 1 to 255, not {size!r}."
                )
        self.branching = Branching(children=top_k, likeliest=nodes)

    def plan(self, situation: Situation) -> list[int]:
        return [candidate.limit for candidate in situation.candidates]

    def tree(self, state: None) -> tuple[int, int]:
        return self.branching.likeliest, self.branching.children

    def admits(self, state: None, rows: int, depth: int) -> bool:
        raise SpecdecError(
            f"The gate {self.name} shapes its own tree, but this drafter's drafts are static. "
            "Use gate=fixed or gate=cost."
        )


class Eagle2Gate(LikeliestGate):
    """EAGLE-2 (Li et al., 2024): expands the best nodes of each depth, then reranks them all."""

    def __init__(self, width: int = 6, nodes: int = 60, top_k: int = 10) -> None:
        super().__init__(width, nodes, top_k)

    @property
    def name(self) -> str:
        return f"eagle2 {self.width}, tree of {self.branching.likeliest}"


class DDTreeGate(LikeliestGate):
    """DDTree (arXiv 2604.12989): exactly the `nodes` likeliest paths. No depth can hold more than
    that many of them, so a beam as wide finds the tree that its heap does."""

    def __init__(self, width: int = 15, nodes: int = 64) -> None:
        super().__init__(width, nodes, top_k=nodes)

    @property
    def name(self) -> str:
        return f"ddtree {self.width}, tree of {self.branching.likeliest}"
