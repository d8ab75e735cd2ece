"""A live drafter as the speculator's source of drafts."""

from collections.abc import Mapping
from typing import Any

from specdec.engine.sequence import Sequence
from specdec.gates import FixedGate
from specdec.speculation import Draft, Drafter, DraftTree, Speculator, Traits
from specdec.speculation.cursor import propose
from specdec.speculation.speculator import DraftSize, failing


class NoDrafter(Drafter):
    def propose(self, state: Any, width: int) -> Draft:
        return Draft()


class NoSpeculator(Speculator[Sequence]):
    """Plain decoding is the same loop at width 0. It is the baseline, so it pays for no gate."""

    def __init__(self) -> None:
        super().__init__(FixedGate(0), lambda sizes: {}, "", None)

    def plan(self, sequences: object, prompt_rows: int = 0) -> None:
        pass

    def settle(self, sequence: Sequence, emitted: object) -> dict[str, float]:
        return {}


def live_drafts(
    traits: Traits, vocab_size: int, sizes: Mapping[Sequence, DraftSize]
) -> dict[Sequence, DraftTree]:
    """An error fails every sequence in a call, so they share one only if the drafter batches."""
    calls: dict[object, list[Sequence]] = {}
    for sequence, size in sizes.items():
        with failing(sequence):
            sequence.memory.cursor.catch_up()
            is_tree = size.beam is not None
            shares = traits.batches or (is_tree and traits.branches)
            calls.setdefault(is_tree if shares else sequence, []).append(sequence)

    trees = {}
    for call in calls.values():
        with failing(*call):
            widths = [sizes[sequence].width for sequence in call]
            beams = [sizes[sequence].beam for sequence in call]
            cursors = [sequence.memory.cursor for sequence in call]
            drafts = propose(cursors, widths, [beam for beam in beams if beam is not None])
            for sequence, draft, width in zip(call, drafts, widths, strict=True):
                with failing(sequence):
                    trees[sequence] = sequence.memory.cursor.read(draft, width, vocab_size)
    return trees
