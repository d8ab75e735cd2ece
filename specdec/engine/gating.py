"""What a gate is asked between a draft and its pass, and told after it.

The engine, replay and `check_gate` all go through here.
"""

from collections.abc import Sequence
from typing import Any

from specdec.engine.gate import Gate, Situation
from specdec.engine.proposal import Proposal

HOOKS = ("tree", "goes_on", "keep", "review", "notes")


class WithDefaults(Gate):
    """Stands for a gate that uses the name of an optional method for a setting of its own."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self.width, self.needs_prices = gate, gate.width, gate.needs_prices
        vars(self).update({name: own for name in HOOKS if callable(own := getattr(gate, name))})

    def start(self) -> Any:
        return self._gate.start()

    def plan(self, situation: Situation) -> list[int]:
        return self._gate.plan(situation)

    def observe(self, state: Any, drafted: int, accepted: int) -> None:
        self._gate.observe(state, drafted, accepted)


def with_hooks(gate: Gate) -> Gate:
    return gate if all(callable(getattr(gate, name)) for name in HOOKS) else WithDefaults(gate)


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

    def settle(
        self, gate: Gate, state: Any, depth: int, accepted: int, emitted: Sequence[int]
    ) -> dict[str, float]:
        """Tells the gate how a round ended, and returns its notes for the record."""
        gate.observe(state, depth, accepted)
        self._see(gate, state, emitted, verified=depth > 0)
        return {f"gate.{name}": float(value) for name, value in gate.notes(state).items()}

    def _see(self, gate: Gate, state: Any, emitted: Sequence[int], verified: bool) -> None:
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
