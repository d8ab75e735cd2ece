"""What a gate is asked between a draft and its pass, and told after it.

The engine, replay and `check_gate` all go through here, so they cannot disagree.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specdec.engine.gate import Gate, Situation

NEGLIGIBLE = 0.005  # a node with less chance of being emitted is left out of a tree


@dataclass(slots=True)
class Proposal:
    """A draft as plain numbers. In a tree, a node's first child is the drafter's first choice."""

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
        nodes, last = [], -1
        for node, parent in enumerate(self.parents):
            if parent == last:
                nodes.append(last := node)
        chain = self.take(nodes)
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


class PlansOnly(Gate):
    """Stands for a gate that uses the name of an optional method for a setting of its own."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self.width, self.needs_prices = gate, gate.width, gate.needs_prices

    def start(self) -> Any:
        return self._gate.start()

    def plan(self, situation: Situation) -> list[int]:
        return self._gate.plan(situation)

    def observe(self, state: Any, drafted: int, accepted: int) -> None:
        self._gate.observe(state, drafted, accepted)


def with_hooks(gate: Gate) -> Gate:
    hooks = gate.tree, gate.goes_on, gate.keep, gate.review, gate.notes
    return gate if all(map(callable, hooks)) else PlansOnly(gate)


def choose(gate: Gate, state: Any, draft: Proposal, nodes: int, blind: bool = False) -> Proposal:
    """The part of a draft that is to be verified.

    `blind` is for sampled tokens under a rule that knows their law. Dropping one for what it turned
    out to be would bias the output, so the gate sees the draft a token at a time, and the first
    token that it turns down is still verified.
    """
    if blind:
        for count in range(1, len(draft.tokens) + 1):
            if gate.keep(state, count, (seen := draft.head(count)).features) < count:
                return seen
        return draft
    features: dict[str, Any] = draft.features
    if draft.parents is not None:
        draft = draft.best_first(nodes)
        features = draft.features | {"parent": draft.parents}
    return draft.head(max(0, gate.keep(state, len(draft.tokens), features)))


class Watch:
    """Compares a draft's first choices with the tokens that follow, verified or not."""

    __slots__ = ("_guesses", "_right")

    def __init__(self) -> None:
        self._guesses: Sequence[int] = ()
        self._right = 0

    @property
    def is_open(self) -> bool:
        return bool(self._guesses)

    def start(self, gate: Gate, state: Any, guesses: Sequence[int]) -> None:
        if self._guesses and self._right:  # the last draft was right as far as it got
            gate.review(state, self._right, self._right)
        self._guesses, self._right = guesses, 0

    def see(self, gate: Gate, state: Any, emitted: Sequence[int], verified: bool) -> None:
        """A draft that was not verified at all stays under watch until it is settled."""
        guesses, right, missed = self._guesses, self._right, False
        for token in emitted[: len(guesses) - right]:
            if missed := token != guesses[right]:
                break
            right += 1
        self._right = right
        if guesses and (missed or verified or right == len(guesses)):
            gate.review(state, right + missed, right)
            self._guesses = ()
