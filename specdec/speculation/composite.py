"""The base of a drafter that is made of others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from specdec.speculation.cursor import DraftCursor
from specdec.speculation.protocols import DraftContext, Drafter, Verification, optional
from specdec.speculation.traits import traits_of
from specdec.target import Tap, Target

NEEDS = ("taps", "top_choices", "reads_cache", "needs_continuation", "expanded")


@dataclass
class CompositeState:
    """What a `CompositeDrafter` keeps for one sequence."""

    context: DraftContext
    cursors: list[DraftCursor]  # one for each part


class CompositeDrafter(Drafter):
    """It asks the engine for all that its `parts` need, and passes on all that it hears.

    Write `propose`. There, `state.cursors[i].catch_up()` gives the state of `parts[i]`.
    """

    def __init__(self, parts: Iterable[Drafter]) -> None:
        self.parts = self._parts_driven = list(parts)
        self._take_on_needs()

    @property
    def cost_key(self) -> str:
        return f"{self.name} of {', '.join(part.cost_key for part in self.parts)}"

    @optional
    def attach(self, target: Target) -> None:
        for part in self.parts:
            part.attach(target)
        self._take_on_needs()

    def start(self, context: DraftContext) -> CompositeState:
        return CompositeState(context, [DraftCursor(part, context) for part in self.parts])

    def commit(
        self, state: CompositeState, tokens: Sequence[int], taps: dict[Tap, mx.array]
    ) -> None:
        for cursor in state.cursors:
            cursor.keep(tokens, taps)

    @optional
    def on_verify(self, state: CompositeState, verification: Verification) -> None:
        for cursor in state.cursors:
            cursor.on_verify(verification)

    def learn(self, is_needed: Callable[[], bool] = lambda: False) -> None:
        for part in self.parts:
            part.learn(is_needed)

    def in_vocabulary(self, state: CompositeState, token: int) -> bool | None:
        answers = {c.drafter.in_vocabulary(c.catch_up(), token) for c in state.cursors}
        return any(answers) if answers - {None} else None

    @optional
    def state_dict(self) -> dict[str, Any]:
        states = [part.state_dict() for part in self.parts]
        return {"parts": states} if any(states) else {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        states = saved.get("parts", [{}] * len(self.parts))
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)

    def _take_on_needs(self) -> None:
        """Sets each attribute to its class's value, joined with what the parts need now."""
        for name in NEEDS:
            vars(self).pop(name, None)
        traits = traits_of(self)
        for name in NEEDS:
            setattr(self, name, getattr(traits, name))
