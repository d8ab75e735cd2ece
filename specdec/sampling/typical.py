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
        _, path = _best_path(root)
        return [*(node.token for node in path), rng.pick([root, *path][-1].p)]

    def tree_notes(self, root: Node, emitted: Sequence[int]) -> dict[str, float]:
        """The total variation between p and what is emitted, summed over the tokens."""
        departure, node = 0.0, root
        for token in emitted:
            if node.children:
                child = node.child(token) or node.children[0]
                standing = np.where(node.p > _floor(node), child.q, 0)
                departure += float(np.abs(standing - standing.sum() * node.p).sum() / 2)
                node = child
        return {"departure": departure}


def _best_path(node: Node) -> tuple[tuple[int, float], list[Node]]:
    """The length and the log-probability of the best path that stands below it, and its nodes."""
    best, path = (0, 0.0), []
    for child in node.children:
        if (prob := float(node.p[child.token])) > _floor(node):
            (length, log_prob), below = _best_path(child)
            if (score := (length + 1, log_prob + math.log(prob))) > best:
                best, path = score, [child, *below]
    return best, path


def _floor(node: Node) -> float:
    return min(CEILING, SHARE * math.exp(-node.entropy))
