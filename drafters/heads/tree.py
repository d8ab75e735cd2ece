"""A static tree: the same shape in every round, given as paths of ranks.

The path [1, 0] is the best token after the second-best first token.
"""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

from specdec import Draft, DraftContext, SpecdecError
from specdec.learned import DraftBuilder, Head

MAX_NODES = 255

Ranks = tuple[int, ...]
Shape = dict[Ranks, list[int]]  # the ranks of the children of each node that has any

# The children of each node in the tree of 63 that Medusa and Hydra published for Vicuna-7B.
PAPER_CHILDREN: dict[Ranks, int] = {
    (): 10,
    **{(rank,): count for rank, count in enumerate([10, 7, 3, 2, 1, 1, 1, 1, 1, 1])},
    **{(0, rank): count for rank, count in enumerate([10, 3, 2, 1, 1, 1, 1, 1])},
    (1, 0): 2,
    (2, 0): 1,
    (0, 0, 0): 2,
}


def read_shape(tree: object) -> Shape:
    if tree == "paper":
        return {node: list(range(count)) for node, count in PAPER_CHILDREN.items()}
    if not (
        isinstance(tree, list | tuple) and 0 < len(tree) <= MAX_NODES and all(map(_is_path, tree))
    ):
        raise SpecdecError(
            f"drafter.tree must be null, paper, or up to {MAX_NODES} paths of ranks, as in "
            "[[0],[1],[0,0]]."
        )
    paths, shape = set(map(tuple, tree)), defaultdict(list)
    for path in sorted(paths):
        if path[:-1] and path[:-1] not in paths:
            raise SpecdecError(f"drafter.tree has {list(path)}. Add its parent, {list(path[:-1])}.")
        shape[path[:-1]].append(path[-1])
    return dict(shape)


def _is_path(path: object) -> bool:
    ranks = path if isinstance(path, list | tuple) else []
    return bool(ranks) and all(type(rank) is int and 0 <= rank < MAX_NODES for rank in ranks)


class StaticTreeBuilder(DraftBuilder):
    """Its tips are the nodes that have children. It keeps no rows in a drafter's cache."""

    def __init__(self, context: DraftContext, limit: int, shape: Shape) -> None:
        super().__init__(context, limit)
        self._shape = shape
        self._paths: dict[Ranks, list[int]] = {(): []}  # each node's tokens, in the draft's order
        self._confidences: list[float] = []
        self._tips: list[Ranks] = [()]
        self._sources = [0]  # for each tip, its parent's row in the last logits

    @property
    def tips(self) -> mx.array:
        anchor = self.context.tokens[-1]
        return mx.array([[anchor, *self._paths[tip]][-1] for tip in self._tips], mx.int32)

    @property
    def paths(self) -> list[list[int]]:
        return [self._paths[tip] for tip in self._tips]

    @property
    def parents(self) -> None:
        raise NotImplementedError

    def add(
        self,
        head: Head,
        logits: mx.array,
        ids: mx.array | None = None,
        confidence: mx.array | None = None,
    ) -> None:
        tips, self._tips = self._tips, []
        count = 1 + max(self._shape[tip][-1] for tip in tips)
        ranked = head.best(logits, self.context, [self._paths[tip] for tip in tips], count, ids)
        for tip, choices in zip(tips, ranked, strict=True):
            for rank in filter(range(len(choices)).__contains__, self._shape[tip]):
                token, prob = choices[rank]
                self._paths[child := (*tip, rank)] = [*self._paths[tip], token]
                self._confidences.append(prob)
                self._tips += [child] if child in self._shape else []
        self._sources = [tips.index(tip[:-1]) for tip in self._tips]
        self.depth += 1

    def carry(self, x: mx.array) -> mx.array:
        return x[mx.array(self._sources)]

    def goes_on(self) -> bool:
        return self.depth < self.limit and bool(self._tips)

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        raise NotImplementedError

    def draft(self) -> Draft:
        places = {node: place for place, node in enumerate(self._paths, start=-1)}
        _, *nodes = self._paths
        tokens, parents = [self._paths[n][-1] for n in nodes], [places[n[:-1]] for n in nodes]
        return Draft(tokens, {"confidence": self._confidences}, parents, static=True)
