"""Recursive rejection (SpecInfer, Miao et al., 2023), without replacement (Jeon et al., 2024)."""

import numpy as np

from specdec.sampling.rejection import Rng
from specdec.sampling.trees import Node, TreeRule


class Recursive(TreeRule):
    """Tries each child against what the earlier ones left of p. On a chain it is `ratio`."""

    name = "recursive"

    def accept_tree(self, root: Node, rng: Rng) -> list[int]:
        p = root.p
        for child in root.children:
            if rng.passes(float(p[child.token]) / float(child.q[child.token])):
                return [child.token, *self.accept_tree(child, rng)]
            residual = np.maximum(p - child.q, 0)
            if residual.any():  # only rounding can reject a token when p equals q
                p = residual / residual.sum()
        return [rng.pick(p)]
