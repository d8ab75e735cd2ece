"""Drives a mix's parts."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import specdec
from drafters.mix.calibration import Calibration, fit_calibration
from drafters.mix.tree import FusedTree
from specdec import CompositeDrafter, CompositeState, Draft, DraftContext, Drafter, SpecdecError
from specdec.learned import BuildsDrafts, traits_of

log = logging.getLogger("specdec")


class MixDrafter(CompositeDrafter):
    """Put the costliest part last. If `build_drafts` makes its trees, it goes on from the others'.

    Args:
        enough: the parts draft in order, until a first token is this likely. By default all do.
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
        parts = list(parts.values() if isinstance(parts, Mapping) else parts)
        if not parts or not all(isinstance(part, Drafter) for part in parts):
            raise SpecdecError("A mix needs drafters as its parts. Leave `none` out.")
        super().__init__(parts)
        self._last_builds = traits_of(parts[-1]).builds_trees
        if isinstance(calibration, str | os.PathLike):
            frame = specdec.load_trace(calibration).frame()
            self.calibration = fit_calibration(frame, len(self.parts))
            log.info("Fitted drafter.calibration=%s", str(self.calibration.values).replace(" ", ""))
        else:
            given: Any = calibration if isinstance(calibration, Sequence | None) else [calibration]
            self.calibration = Calibration(len(self.parts), given)
        self.checkpoint_digest = None if calibration is None else str(self.calibration.values)

    @property
    def name(self) -> str:
        return (" + " if self._enough is None else ", or ").join(part.name for part in self.parts)

    @property
    def cost_key(self) -> str:
        joint = " + " if self._enough is None else f", or under {self._enough:g}, "
        return joint.join(part.cost_key for part in self.parts)

    def start(self, context: DraftContext) -> CompositeState:
        # Merged tokens have no entropy, and each part grows its usual tree for the gate to cut.
        context = replace(context, features=(), branching=specdec.Branching())
        state = super().start(replace(context, goes_on=None))  # only the whole tree asks the gate
        return replace(state, context=context)

    def propose(self, state: CompositeState, width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[CompositeState], widths: Sequence[int]) -> list[Draft]:
        return self._drafts(states, widths, [1] * len(states), branches=False)

    def propose_trees(
        self, states: Sequence[CompositeState], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        return self._drafts(states, depths, beams, branches=True)

    def _drafts(
        self,
        states: Sequence[CompositeState],
        depths: Sequence[int],
        beams: Sequence[int],
        branches: bool,
    ) -> list[Draft]:
        count = len(self.parts)
        trees = [
            FusedTree(state.context, depth, beam, count, self.calibration)
            for state, depth, beam in zip(states, depths, beams, strict=True)
        ]
        waiting = dict(zip(trees, states, strict=True))
        for number, part in enumerate(self.parts):
            if number and self._enough is not None:
                waiting = {t: state for t, state in waiting.items() if t.confidence < self._enough}
            if waiting:
                part_states = [state.cursors[number].catch_up() for state in waiting.values()]
                builds = number == count - 1 and self._last_builds
                _add_part(part, number, part_states, list(waiting), builds)
        return [tree.finish(tree not in waiting, branches) for tree in trees]


def _add_part(
    part: Drafter, number: int, states: list[Any], trees: list[FusedTree], builds: bool
) -> None:
    if builds and isinstance(part, BuildsDrafts):
        part.build_drafts(states, trees)
        return
    drafts = part.propose_trees(states, [t.limit for t in trees], [t.beam for t in trees])
    for tree, draft in zip(trees, drafts, strict=True):
        tree.merge(number, draft)
