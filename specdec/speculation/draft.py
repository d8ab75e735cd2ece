"""A draft as plain numbers, and the walks over its tree."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from specdec.errors import SpecdecError
from specdec.sampling.sampler import tree_paths
from specdec.speculation.protocols import MAX_WIDTH, Draft

NEGLIGIBLE = 0.005  # a node of a lower path probability is left out of a tree
SPARED = "spared"  # the feature that stands for `Draft.spared`, in gates and in traces
MALFORMED = (
    "A draft needs one value of each feature for each token, and parents that come before their "
    "children. Try specdec.check_drafter."
)


@dataclass(slots=True)
class DraftTree:
    """A node's first child is the drafter's first choice. A chain is a tree with no branches."""

    tokens: list[int] = field(default_factory=list)
    features: dict[str, list[float]] = field(default_factory=dict)
    parents: list[int] | None = None  # earlier nodes, or -1 for the anchor; None is a chain
    # For a rule that compares probabilities: the (vocabulary,) distribution that each token
    # and its siblings were drawn from. A token with none counts as certain.
    probs: list[Any] = field(default_factory=list)
    static: bool = False
    scratch: "DraftTree | None" = None

    @classmethod
    def read(cls, draft: Draft, width: int, vocab_size: int) -> "DraftTree":
        """An evaluated draft, as far as the width, and up to any id that the target cannot emit."""
        tokens = np.asarray(draft.tokens, np.int64).tolist()
        features = {name: as_floats(values) for name, values in draft.features.items()}
        if draft.spared:
            features[SPARED] = [1.0] * len(tokens)
        whole = cls(tokens, features, None if draft.parents is None else list(draft.parents))
        if set(map(len, features.values())) - {len(tokens)}:
            raise SpecdecError(MALFORMED)
        if whole.parents is None and tokens and 0 <= min(tokens) <= max(tokens) < vocab_size:
            tree = whole.head(width)
        else:
            tree = whole._usable(width, vocab_size)
        if draft.scratch is not None:
            tree.scratch = cls._read_scratch(draft.scratch, vocab_size)
        tree.static = draft.static or draft.scratch is not None
        return tree

    def _usable(self, width: int, vocab_size: int) -> "DraftTree":
        """Without the nodes that are too deep, repeat a sibling, or are no token of the target."""
        if len(self.parent_nodes) != len(self.tokens):
            raise SpecdecError(MALFORMED)
        depths = {-1: 0}  # only the nodes that stay get a depth
        edges = set()
        for node, edge in enumerate(zip(self.parent_nodes, self.tokens, strict=True)):
            parent, token = edge
            if not -1 <= parent < node:
                raise SpecdecError(MALFORMED)
            if depths.get(parent, width) < width and 0 <= token < vocab_size and edge not in edges:
                depths[node] = depths[parent] + 1
                edges.add(edge)
        return self if len(depths) > len(self.tokens) else self.take(list(depths)[1:])

    @classmethod
    def _read_scratch(cls, scratch: Draft, vocab_size: int) -> "DraftTree":
        """Unlike candidates, two of these rows may spell one path, each with rows below it."""
        if not isinstance(scratch, Draft) or len(scratch.tokens) > MAX_WIDTH:
            raise SpecdecError(f"Give a draft's scratch as a Draft of up to {MAX_WIDTH} tokens.")
        edges = scratch.edges()
        if not all(-1 <= up < i and 0 <= token < vocab_size for i, (up, token) in enumerate(edges)):
            raise SpecdecError(
                "A draft's scratch needs the target's ids, and parents that come before their "
                "children."
            )
        return cls([token for _, token in edges], {}, [parent for parent, _ in edges])

    @property
    def branches(self) -> bool:
        return self.parents is not None and self.parents != list(range(-1, len(self.tokens) - 1))

    def with_scratch(self) -> "DraftTree":
        """All the rows to compute: its nodes, then the scratch rows that none of them spells."""
        if self.scratch is None:
            return self
        nodes = {edge: i for i, edge in enumerate(zip(self.parent_nodes, self.tokens, strict=True))}
        placed = [-1]  # the anchor, then each scratch row's node
        for parent, token in zip(self.scratch.parent_nodes, self.scratch.tokens, strict=True):
            placed.append(nodes.setdefault((placed[parent + 1], token), len(nodes)))
        return DraftTree([token for _, token in nodes], {}, [parent for parent, _ in nodes])

    def as_static(self) -> "DraftTree":
        return replace(self, parents=self.parents if self.branches else None, static=True)

    @property
    def is_spared(self) -> bool:
        return SPARED in self.features

    @property
    def parent_nodes(self) -> Sequence[int]:
        """`parents`, spelt out for a chain too."""
        return range(-1, len(self.tokens) - 1) if self.parents is None else self.parents

    @property
    def parent_rows(self) -> list[int]:
        """Each row's parent, in a pass where the anchor is row 0 and node i is row i + 1."""
        return [-1, *(parent + 1 for parent in self.parent_nodes)]

    @property
    def depth(self) -> int:
        return len(self.tokens) if self.parents is None else max(self.depths(), default=0)

    def depths(self) -> list[int]:
        """Each node's depth, from 1."""
        depths: list[int] = []
        for parent in self.parent_nodes:
            depths.append(1 if parent < 0 else depths[parent] + 1)
        return depths

    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the tokens from the anchor down to it."""
        return tree_paths(self.tokens, self.parent_nodes)[1:]

    def path(self, emitted: Sequence[int]) -> list[int]:
        """The nodes that spell the start of `emitted`."""
        nodes: list[int] = []
        if not self.tokens:
            return nodes
        parents, last = self.parent_nodes, -1
        for node, token in enumerate(self.tokens):
            if parents[node] == last and len(nodes) < len(emitted) and token == emitted[len(nodes)]:
                nodes.append(node)
                last = node
        return nodes

    def take(self, nodes: Sequence[int]) -> "DraftTree":
        """Those nodes, which must come after their parents."""
        features = {name: [values[i] for i in nodes] for name, values in self.features.items()}
        parents = None
        if self.parents is not None:
            places = {node: place for place, node in enumerate(nodes)}
            parents = [places.get(self.parents[i], -1) for i in nodes]
        probs = self.probs and [self.probs[i] for i in nodes]
        return DraftTree([self.tokens[i] for i in nodes], features, parents, probs)

    def head(self, count: int) -> "DraftTree":
        if count >= len(self.tokens):
            return self
        features = {name: values[:count] for name, values in self.features.items()}
        parents = self.parents and self.parents[:count]
        return DraftTree(self.tokens[:count], features, parents, self.probs[:count])

    def main_path(self) -> "DraftTree":
        """The chain of first choices."""
        if self.parents is None:
            return self
        chain = self.take(first_choices(self.parents))
        chain.parents = None
        return chain

    def within(self, depth: int) -> "DraftTree":
        depths = self.depths()
        if depths == sorted(depths):  # a tree that grew a depth at a time is in this order
            return self.head(bisect.bisect_right(depths, depth))
        return self.take([node for node in range(len(depths)) if depths[node] <= depth])

    def best_first(self, count: int, floor: float = NEGLIGIBLE) -> "DraftTree":
        """A tree's `count` likeliest nodes, in that order. Every start of it is a tree too."""
        confidences = self.features.get("confidence") or [0.5] * len(self.tokens)
        path_probs: list[float] = []
        for confidence, parent in zip(confidences, self.parent_nodes, strict=True):
            prob = min(confidence, 1.0) if confidence > 0 else 0.0  # a NaN counts as 0
            path_probs.append(prob if parent < 0 else prob * path_probs[parent])
        likely = [node for node, prob in enumerate(path_probs) if prob >= floor]
        return self.take(sorted(likely, key=path_probs.__getitem__, reverse=True)[:count])


def first_choices(parents: Sequence[float], below: int = -1) -> list[int]:
    """The first child of the anchor or of another node, its first child, and so on."""
    nodes, last = [], below
    for node, parent in enumerate(parents):
        if parent == last:
            nodes.append(node)
            last = node
    return nodes


def as_floats(feature: Any) -> Any:
    """Gives Python numbers. NumPy cannot read the bfloat16 that a Mac computes in."""
    return feature.tolist() if hasattr(feature, "tolist") else [float(value) for value in feature]
