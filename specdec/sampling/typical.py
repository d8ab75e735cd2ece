"""Typical acceptance (Medusa, Cai et al., 2024), which is lossy."""

import math
from collections.abc import Sequence

import numpy as np

from specdec.sampling.rejection import Rng
from specdec.sampling.trees import Node, TreeRule

CEILING, SHARE = 0.09, 0.3  # Medusa's epsilon and delta


class Typical(TreeRule):
    """Any token that is likely enough stands. The longest such path wins, then the likeliest."""

    name, lossy = "typical", True
    draws_siblings = False  # as in Medusa; this also keeps a tree's departure exact

    def accept_tree(self, root: Node, rng: Rng) -> list[int]:
        path, _ = _best_path(root)
        return [*(node.token for node in path), rng.pick([root, *path][-1].p)]

    def tree_notes(self, root: Node, emitted: Sequence[int]) -> dict[str, float]:
        """The total variation between p and what is emitted, summed over the tokens."""
        departure, node = 0.0, root
        for token in emitted:
            if node.children:
                child = node.child(token) or node.children[0]
                standing = np.where(node.p > _floor(node.p), child.q, 0)
                departure += float(np.abs(standing - standing.sum() * node.p).sum() / 2)
                node = child
        return {"departure": departure}


def _best_path(node: Node) -> tuple[list[Node], float]:
    """The nodes that stand below it, and the log of their probability."""
    paths: list[tuple[list[Node], float]] = [([], 0.0)]
    floor = _floor(node.p) if node.children else 1.0
    for child in node.children:
        if (prob := float(node.p[child.token])) > floor:
            below, log_prob = _best_path(child)
            paths.append(([child, *below], math.log(prob) + log_prob))
    return max(paths, key=lambda path: (len(path[0]), path[1]))


def _floor(p: np.ndarray) -> float:
    likely = p[p > 0]
    return min(CEILING, SHARE * float(np.exp(likely @ np.log(likely))))
