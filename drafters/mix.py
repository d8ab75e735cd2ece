"""Joins drafters, and offers whichever of their tokens are the likelier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from specdec import Draft, DraftContext, Drafter, SpecdecError, Target

UNSTATED = 0.5  # the confidence of a drafter that reports none


@dataclass
class Node:
    doubt: float = 1.0  # that it is wrong, taking the drafters that offer it as independent
    children: dict[int, "Node"] = field(default_factory=dict)

    def choices(self) -> list[tuple[int, float, "Node"]]:
        """Its children, likeliest first. They exclude each other, so each needs the rest wrong."""
        odds = {token: 1 / max(node.doubt, 1e-4) - 1 for token, node in self.children.items()}
        total = 1 + sum(odds.values())
        ranked = sorted(odds, key=lambda token: -odds[token])
        return [(token, odds[token] / total, self.children[token]) for token in ranked]


class MixDrafter(Drafter):
    """Every part drafts in every round. A chain follows the likeliest token at each depth."""

    def __init__(self, parts: Sequence[Drafter] | Mapping[str, Drafter]) -> None:
        self._parts = list(parts.values() if isinstance(parts, Mapping) else parts)
        if not self._parts or not all(isinstance(part, Drafter) for part in self._parts):
            raise SpecdecError("A mix needs drafters as its parts. Leave `none` out.")
        self.needs_continuation = any(part.needs_continuation for part in self._parts)

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self._parts)

    @property
    def cost_key(self) -> str:
        return " + ".join(part.cost_key for part in self._parts)

    def attach(self, target: Target) -> None:
        for part in self._parts:
            part.attach(target)
        self.taps = tuple(dict.fromkeys(tap for part in self._parts for tap in part.taps))

    def start(self, context: DraftContext) -> list[Any]:
        # No one part's confidence can say whether the whole draft should go on.
        return [part.start(replace(context, goes_on=None)) for part in self._parts]

    def commit(self, state: list[Any], tokens: Sequence[int], taps: dict[Any, mx.array]) -> None:
        for part, own in zip(self._parts, state, strict=True):
            part.commit(own, tokens, {tap: taps[tap] for tap in part.taps})

    def propose(self, state: list[Any], width: int) -> Draft:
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
        roots = [Node() for _ in states]
        for part, own in zip(self._parts, zip(*states, strict=True), strict=True):
            for root, draft in zip(roots, part.propose_trees(own, depths, beams), strict=True):
                tokens, nodes = _numbers(draft.tokens), {-1: root}
                chances = _numbers(draft.features.get("confidence", [UNSTATED] * len(tokens)))
                for i, parent in enumerate(draft.parents or range(-1, len(tokens) - 1)):
                    nodes[i] = nodes[parent].children.setdefault(tokens[i], Node())
                    nodes[i].doubt *= 1 - chances[i]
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
