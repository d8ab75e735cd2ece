"""Drives a mix's parts."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

import specdec
from drafters.mix.calibration import Calibration, fit_calibration
from drafters.mix.tree import FusedTree
from specdec import Draft, DraftContext, DraftCursor, Drafter, SpecdecError, Target, Verification
from specdec.learned import BuildsDrafts

log = logging.getLogger("specdec")


@dataclass
class MixState:
    context: DraftContext
    cursors: list[DraftCursor]


class MixDrafter(Drafter):
    """Put the costliest part last. If it uses `BuildsDrafts`, the gate can stop it early.

    Args:
        enough: the parts draft in order, until a first token has this chance. By default all do.
        calibration: a trace of this mix, to fit the parts' confidences on, or the fitted numbers.
    """

    def __init__(
        self,
        parts: Sequence[Drafter] | Mapping[str, Drafter],
        enough: float | None = None,
        calibration: str | os.PathLike[str] | Sequence[float] | None = None,
    ) -> None:
        if enough is not None and not (isinstance(enough, int | float) and 0 <= enough <= 1):
            raise SpecdecError(f"enough must be a confidence from 0 to 1, not {enough!r}.")
        self._enough = enough
        self._parts = list(parts.values() if isinstance(parts, Mapping) else parts)
        if not self._parts or not all(isinstance(part, Drafter) for part in self._parts):
            raise SpecdecError("A mix needs drafters as its parts. Leave `none` out.")
        self.needs_continuation = any(part.needs_continuation for part in self._parts)
        self.reads_cache = any(part.reads_cache for part in self._parts)
        self.learns_online = any(part.learns_online for part in self._parts)
        self.observes = any(part.observes for part in self._parts)
        if isinstance(calibration, str | os.PathLike):
            frame = specdec.load_trace(calibration).frame()
            self.calibration = fit_calibration(frame, len(self._parts))
            log.info("Fitted drafter.calibration=%s", str(self.calibration.values).replace(" ", ""))
        else:
            given: Any = calibration if isinstance(calibration, Sequence | None) else [calibration]
            self.calibration = Calibration(len(self._parts), given)
        self.checkpoint_digest = None if calibration is None else str(self.calibration.values)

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
        self.top_choices = max(part.top_choices for part in self._parts)
        self.expanded = any(part.expanded for part in self._parts)

    def start(self, context: DraftContext) -> MixState:
        context = replace(context, features=())  # merged tokens have no entropy
        own = replace(context, goes_on=None)  # only the whole tree asks the gate
        return MixState(context, [DraftCursor(part, own) for part in self._parts])

    def commit(self, state: MixState, tokens: Sequence[int], taps: dict[Any, mx.array]) -> None:
        for cursor in state.cursors:
            cursor.keep(tokens, taps)

    def on_verify(self, state: MixState, verification: Verification) -> None:
        for cursor in state.cursors:
            cursor.on_verify(verification)

    def in_vocabulary(self, state: MixState, token: int) -> bool | None:
        answers = {own.drafter.in_vocabulary(own.catch_up(), token) for own in state.cursors}
        return any(answers) if answers - {None} else None

    def propose(self, state: MixState, width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[MixState], widths: Sequence[int]) -> list[Draft]:
        return self._drafts(states, widths, [1] * len(states), branches=False)

    def propose_trees(
        self, states: Sequence[MixState], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        return self._drafts(states, depths, beams, branches=True)

    def _drafts(
        self,
        states: Sequence[MixState],
        depths: Sequence[int],
        beams: Sequence[int],
        branches: bool,
    ) -> list[Draft]:
        count = len(self._parts)
        trees = [
            FusedTree(state.context, depth, beam, count, self.calibration)
            for state, depth, beam in zip(states, depths, beams, strict=True)
        ]
        waiting = dict(zip(trees, states, strict=True))
        for number, part in enumerate(self._parts):
            if number and self._enough is not None:
                waiting = {t: state for t, state in waiting.items() if t.confidence < self._enough}
            if waiting:
                own = [state.cursors[number].catch_up() for state in waiting.values()]
                _add_part(part, number, own, list(waiting), is_last=number == count - 1)
        return [tree.finish(tree not in waiting, branches) for tree in trees]


def _add_part(
    part: Drafter, number: int, states: list[Any], trees: list[FusedTree], is_last: bool
) -> None:
    # A subclass with a `propose_trees` of its own must not be bypassed.
    builds = getattr(part.propose_trees, "__func__", None) is BuildsDrafts.propose_trees
    if is_last and builds and isinstance(part, BuildsDrafts):
        part.build_drafts(states, trees)
        return
    drafts = part.propose_trees(states, [t.limit for t in trees], [t.beam for t in trees])
    for tree, draft in zip(trees, drafts, strict=True):
        tree.merge(number, draft)
