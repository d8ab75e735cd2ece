"""Fits a draft to a constraint, and finds the mask of each of its rows."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from specdec.speculation.draft import DraftTree
from specdec.speculation.protocols import Constraint

MAX_FORCED = 32  # tokens that may be added to a draft, which bounds a pass


class MaskedDraft(NamedTuple):
    draft: DraftTree
    masks: np.ndarray  # (1 + nodes, vocabulary): the tokens that may follow each row
    forced: list[bool]  # for each node, whether the constraint left no other token
    forbidden: set[int]  # the rows after which a token of the drafter's was dropped


def constrain(
    draft: DraftTree,
    constraint: Constraint,
    mask: np.ndarray,
    depth: int,
    ends: Collection[int],
    lossy: bool,
) -> MaskedDraft:
    """Walks the draft depth first from the anchor, whose `mask` is given, and rolls back.

    A token that the constraint forces takes the drafter's place, and lengthens the main path up
    to `depth`. A forbidden token is dropped with all below it, unless it has a distribution: a
    lossless rule must then reject it, since dropping it would bias the output.
    """
    children: dict[int | None, dict[int, int | None]] = {}  # {parent: {token: node}}
    for node, (parent, token) in enumerate(zip(draft.parent_nodes, draft.tokens, strict=True)):
        children.setdefault(parent, {})[token] = node
    tokens: list[int] = []
    parents: list[int] = []
    probs: list[Any] = []
    masks: list[Any] = [mask]
    forced: list[bool] = []
    forbidden: set[int] = set()

    def visit(node: int | None, row: int, room: int, on_main_path: bool) -> None:
        """`node` is in `draft`, or None past its end. `row` is that node's in the result."""
        offered = children.get(node, {})
        only = forced_token(masks[row])
        if only is not None:
            is_added = on_main_path and room > 0 and only not in ends
            offered = {only: offered.get(only)} if only in offered or is_added else {}
        for token, child in offered.items():
            q = draft.probs[child] if draft.probs and only is None and child is not None else None
            if not masks[row][token] and (q is None or lossy):
                forbidden.add(row)
                continue
            advances = masks[row][token] and token not in ends
            if advances:
                constraint.advance(token)
            next_mask = np.array(constraint.mask()) if advances else None
            goes_on = next_mask is not None and next_mask.any()
            tokens.append(token)
            parents.append(row - 1)
            probs.append(q)
            forced.append(only is not None)
            masks.append(next_mask if goes_on else mask)  # nothing follows an end or a dead end
            if goes_on:
                visit(child, len(tokens), room - 1, on_main_path)
            if advances:
                constraint.rollback(1)
            on_main_path = False

    visit(-1, 0, min(depth, draft.depth + MAX_FORCED), on_main_path=True)
    is_chain = parents == list(range(-1, len(tokens) - 1))
    fitted = DraftTree(tokens, {}, None if is_chain else parents, probs if draft.probs else [])
    return MaskedDraft(fitted, np.stack(masks), forced, forbidden)


def forced_token(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if np.count_nonzero(mask) == 1 else None
