"""Joins drafters, and offers whichever of their tokens are the likelier."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from specdec import Draft, DraftContext, DraftCursor, Drafter, SpecdecError, Target, Verification

UNSTATED = 0.5  # the confidence of a drafter that reports none


@dataclass
class Node:
    doubt: float = 1.0  # that it is wrong, taking the drafters that offer it as independent
    children: dict[int, "Node"] = field(default_factory=dict)

    def add(self, draft: Draft) -> float:
        """Merges a draft in below this node, and returns its first token's confidence, or -1."""
        tokens, nodes = _numbers(draft.tokens), {-1: self}
        chances = _numbers(draft.features.get("confidence", [UNSTATED] * len(tokens)))
        for i, parent in enumerate(draft.parents or range(-1, len(tokens) - 1)):
            nodes[i] = nodes[parent].children.setdefault(tokens[i], Node())
            nodes[i].doubt *= 1 - chances[i]
        return chances[0] if tokens else -1

    def choices(self) -> list[tuple[int, float, "Node"]]:
        """Its children, likeliest first. They exclude each other, so each needs the rest wrong."""
        odds = {token: 1 / max(node.doubt, 1e-4) - 1 for token, node in self.children.items()}
        total = 1 + sum(odds.values())
        ranked = sorted(odds, key=lambda token: -odds[token])
        return [(token, odds[token] / total, self.children[token]) for token in ranked]


class MixDrafter(Drafter):
    """A chain follows the likeliest token at each depth.

    By default every part drafts in every round. With `enough`, they draft in order until one has
    that much confidence in its first token, and the gate may stop each by its own confidence.
    """

    def __init__(
        self, parts: Sequence[Drafter] | Mapping[str, Drafter], enough: float | None = None
    ) -> None:
        if enough is not None and not (isinstance(enough, int | float) and 0 <= enough <= 1):
            raise SpecdecError(f"enough must be a confidence from 0 to 1, not {enough!r}.")
        self._enough = enough
        self._parts = list(parts.values() if isinstance(parts, Mapping) else parts)
        if not self._parts or not all(isinstance(part, Drafter) for part in self._parts):
            raise SpecdecError("A mix needs drafters as its parts. Leave `none` out.")
        self.needs_continuation = any(part.needs_continuation for part in self._parts)
        self.learns_online = any(part.learns_online for part in self._parts)

    @property
    def name(self) -> str:
        return (" + " if self._enough is None else ", or ").join(part.name for part in self._parts)

    @property
    def cost_key(self) -> str:
        joint = " + " if self._enough is None else f", or under {self._enough:g}, "
        return joint.join(part.cost_key for part in self._parts)

    def state_dict(self) -> dict[str, Any]:
        states = [part.state_dict() for part in self._parts]
        return {"parts": states} if any(states) else {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for part, state in zip(
            self._parts, saved.get("parts", [{}] * len(self._parts)), strict=True
        ):
            part.load_state_dict(state)

    def attach(self, target: Target) -> None:
        for part in self._parts:
            part.attach(target)
        self.taps = tuple(dict.fromkeys(tap for part in self._parts for tap in part.taps))
        self.expanded = any(part.expanded for part in self._parts)

    def start(self, context: DraftContext) -> list[DraftCursor]:
        # Merged tokens have no feature but their confidence.
        context = replace(context, features=())
        if self._enough is None:  # no one part's confidence can say whether the whole goes on
            context = replace(context, goes_on=None)
        return [DraftCursor(part, context) for part in self._parts]

    def commit(
        self, state: list[DraftCursor], tokens: Sequence[int], taps: dict[Any, mx.array]
    ) -> None:
        for cursor in state:
            cursor.keep(tokens, taps)

    def on_verify(self, state: list[DraftCursor], verification: Verification) -> None:
        for cursor in state:
            cursor.on_verify(verification)

    def propose(self, state: list[DraftCursor], width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[Any], widths: Sequence[int]) -> list[Draft]:
        roots = self._merged(states, widths, [1] * len(states))
        return [_flatten(root, branches=False) for root in roots]

    def propose_trees(
        self, states: Sequence[Any], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        return [_flatten(root, branches=True) for root in self._merged(states, depths, beams)]

    def _merged(
        self, states: Sequence[Any], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Node]:
        roots, open_ones = [Node() for _ in states], list(range(len(states)))
        for number, part in enumerate(self._parts):
            own = [states[i][number].catch_up() for i in open_ones]
            sizes = ([values[i] for i in open_ones] for values in (depths, beams))
            for i, draft in zip(list(open_ones), part.propose_trees(own, *sizes), strict=True):
                if roots[i].add(draft) >= (math.inf if self._enough is None else self._enough):
                    open_ones.remove(i)
            if not open_ones:
                break
        return roots


def _numbers(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _flatten(root: Node, branches: bool) -> Draft:
    tokens, confidence, parents, queue = list[int](), [], [], [(-1, root)]
    for place, node in queue:  # which grows as it is read
        for token, chance, child in node.choices()[: None if branches else 1]:
            queue.append((len(tokens), child))
            tokens.append(token)
            confidence.append(chance)
            parents.append(place)
    return Draft(tokens, {"confidence": confidence}, parents if branches else None)
