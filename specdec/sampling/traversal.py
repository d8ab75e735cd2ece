"""Traversal verification (Weng et al., 2025)."""

import numpy as np

from specdec.sampling.rejection import Rng
from specdec.sampling.trees import Node, TreeRule


class Traversal(TreeRule):
    """Judges whole paths from the leaves up, so a node is dropped only after all below it.
    On a chain it is `block`."""

    name = "traversal"

    def accept_tree(self, root: Node, rng: Rng) -> list[int]:
        emitted = self._visit(root, 1.0, rng)
        assert emitted is not None  # the root's weight stays 1
        return emitted

    def _visit(self, node: Node, weight: float, rng: Rng) -> list[int] | None:
        """The tokens to emit below `node`, or None if it falls. `weight` is its path's chance."""
        p = node.p
        for child in node.children:
            odds = weight * float(p[child.token]) / float(child.q[child.token])
            if odds and (below := self._visit(child, min(1.0, odds), rng)):
                return [child.token, *below]
            residual = np.maximum(weight * p - child.q, 0)
            if mass := float(residual.sum()):
                weight, p = mass / (mass + (1 - weight)), residual / mass
            elif weight < 1:  # at 1, p equals q, and only rounding made the child fall
                return None
        return [rng.pick(p)] if rng.passes(weight) else None
