"""A draft as plain numbers, and the walks over its tree."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

NEGLIGIBLE = 0.005  # a node with less chance of being emitted is left out of a tree


@dataclass(slots=True)
class Proposal:
    """In a tree, a node's first child is the drafter's first choice."""

    tokens: list[int] = field(default_factory=list)
    features: dict[str, list[float]] = field(default_factory=dict)
    parents: list[int] | None = None  # earlier nodes, or -1 for the anchor; None is a chain

    def take(self, nodes: Sequence[int]) -> "Proposal":
        """Those nodes, which must come after their parents."""
        features = {name: [values[i] for i in nodes] for name, values in self.features.items()}
        parents = None
        if self.parents is not None:
            places = {node: place for place, node in enumerate(nodes)}
            parents = [places.get(self.parents[i], -1) for i in nodes]
        return Proposal([self.tokens[i] for i in nodes], features, parents)

    def head(self, count: int) -> "Proposal":
        if count >= len(self.tokens):
            return self
        features = {name: values[:count] for name, values in self.features.items()}
        return Proposal(self.tokens[:count], features, self.parents and self.parents[:count])

    def spine(self) -> "Proposal":
        """The chain of first choices."""
        if self.parents is None:
            return self
        chain = self.take(first_choices(self.parents))
        chain.parents = None
        return chain

    def within(self, depth: int) -> "Proposal":
        depths = self.depths()
        if depths == sorted(depths):  # as a tree that grew a depth at a time is
            return self.head(bisect.bisect_right(depths, depth))
        return self.take([node for node, own in enumerate(depths) if own <= depth])

    @property
    def depth(self) -> int:
        return len(self.tokens) if self.parents is None else max(self.depths(), default=0)

    def depths(self) -> list[int]:
        """Of each node, from 1."""
        if self.parents is None:
            return list(range(1, len(self.tokens) + 1))
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent < 0 else depths[parent] + 1)
        return depths

    def path(self, emitted: Sequence[int]) -> list[int]:
        """The nodes that spell the start of `emitted`."""
        nodes, last, parents = list[int](), -1, self.parents or range(-1, len(self.tokens))
        for node, token in enumerate(self.tokens):
            if parents[node] == last and len(nodes) < len(emitted) and token == emitted[len(nodes)]:
                nodes.append(last := node)
        return nodes

    def best_first(self, count: int) -> "Proposal":
        """A tree's `count` likeliest nodes, in that order. Every start of it is a tree too."""
        chances, reach = self.features.get("confidence") or [0.5] * len(self.tokens), list[float]()
        for chance, parent in zip(chances, self.parents or (), strict=False):
            chance = 1.0 if chance > 1 else chance if chance > 0 else 0.0
            reach.append(chance if parent < 0 else chance * reach[parent])
        likely = [node for node, chance in enumerate(reach) if chance >= NEGLIGIBLE]
        return self.take(sorted(likely, key=reach.__getitem__, reverse=True)[:count])


def first_choices(parents: Sequence[float]) -> list[int]:
    """The first child of the anchor, its first child, and so on."""
    nodes, last = [], -1
    for node, parent in enumerate(parents):
        if parent == last:
            nodes.append(last := node)
    return nodes
