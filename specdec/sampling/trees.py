"""The base of the acceptance rules that take trees, and the tree that they are handed."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from specdec.sampling.rejection import AcceptRule, Rng


@dataclass(eq=False)
class Node:
    """A draft token. The root stands for the anchor, and has only `p` and `children`."""

    token: int
    p: np.ndarray  # (vocabulary,): the target's distribution of the token after this one
    # (vocabulary,): the distribution that this token was drawn from, which lacks its earlier
    # siblings. It is 1 at the token, if that was not sampled.
    q: np.ndarray
    children: list["Node"] = field(default_factory=list)  # in the order drawn

    @cached_property
    def entropy(self) -> float:
        """Of `p`, in nats."""
        likely = self.p[self.p > 0]
        return -float(likely @ np.log(likely))

    def child(self, token: int) -> "Node | None":
        for child in self.children:
            if child.token == token:
                return child
        return None


class TreeRule(AcceptRule):
    """Decides which path of a tree stands. It gets a chain as a tree with no branches."""

    draws_siblings = True  # if not, a tree has the drafter's likeliest tokens, and none is sampled

    @abstractmethod
    def accept_tree(self, root: Node, rng: Rng) -> list[int]:
        """The tokens of a path down from the root, and then one more token."""

    def tree_notes(self, root: Node, emitted: Sequence[int]) -> Mapping[str, float]:
        """Values to record with the round, each as a column."""
        return {}

    def accept(self, p: np.ndarray, q: np.ndarray, draft: Sequence[int], rng: Rng) -> list[int]:
        return self.accept_tree(grow(p, draft, None, list(q)), rng)


def grow(
    p: np.ndarray, draft: Sequence[int], parents: Sequence[int] | None, draft_probs: Sequence[Any]
) -> Node:
    """The root of a draft. `p` has a row for the anchor, and then one for each token.

    `draft_probs` has the drafter's distribution after each token's parent, where it was sampled.
    """
    nodes = [Node(-1, p[0], p[0][:0])]
    edges = zip_longest(parents or range(-1, len(draft) - 1), draft, draft_probs)
    for row, (parent, token, probs) in enumerate(edges, start=1):
        siblings = nodes[parent + 1].children
        q = drawn_from(np.zeros_like(p[row]), token, probs)
        if siblings:
            q[[sibling.token for sibling in siblings]] = 0
            q /= q.sum()
        nodes.append(Node(token, p[row], q))
        siblings.append(nodes[-1])
    return nodes[0]


def drawn_from(q: np.ndarray, token: int, probs: Any) -> np.ndarray:
    """Fills the zeros of `q` with a token's distribution. With no `probs`, it was certain."""
    # From NaNs, a drafter draws the same token whatever the noise.
    if probs is None or not (drafted := np.asarray(probs))[token] > 0:
        q[token] = 1
    else:
        q[: len(drafted)] = drafted  # a drafter's vocabulary may be the shorter
    return q
