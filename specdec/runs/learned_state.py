"""What a run's drafters and gates have learned so far, kept until it ends so that it can resume."""

import os
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

from specdec.engine import Engine
from specdec.errors import SpecdecError, first_line
from specdec.speculation.state import pack_state, unpack_state
from specdec.store.formats import FileFormat
from specdec.store.kinds import LEARNED
from specdec.store.snapshots import read_snapshot, write_snapshot

FORMAT = FileFormat(1)
ADVICE = "Delete it, and the run starts again."
# A state can be far larger than an output. So it is saved only when the outputs have grown by this
# share, or after this long, and a resumed run decodes the ones since then again.
GROWTH, SECONDS = 1 / 16, 60.0


class LearnedState:
    """One file holds every arm's state, so that a crash never leaves them at different outputs."""

    def __init__(self, engines: Mapping[Path, Engine]) -> None:
        """`engines` is keyed by each arm's folder. The file goes in the first folder."""
        first = next(iter(engines))
        self._path = first / LEARNED
        self._saved_outputs, self._saved_at = 0, monotonic()
        self._learners = {
            (os.path.relpath(folder, first), role): learner
            for folder, engine in engines.items()
            for role, learner in [("drafter", engine.drafter), ("gate", engine.gate)]
            if engine.drafter is not None and learner is not None
        }

    def save(self, outputs: int) -> None:
        """Saves the state if that is due. It must reflect exactly the first `outputs` outputs."""
        if outputs < self._saved_outputs * (1 + GROWTH) and monotonic() < self._saved_at + SECONDS:
            return
        states = {name: learner.state_dict() for name, learner in self._learners.items()}
        if any(states.values()):
            text, arrays = pack_state(FORMAT.versioned({"outputs": outputs, "states": states}))
            write_snapshot(self._path, arrays, {"state": text})
        self._saved_outputs, self._saved_at = outputs, monotonic()

    def restore(self, recorded: int) -> int:
        """Loads the saved state, and returns how many of the `recorded` outputs can be kept.

        Outputs after that state are decoded again, so no drafter meets one that it has learned.
        """
        if not self._path.exists():
            return 0 if any(part.state_dict() for part in self._learners.values()) else recorded
        arrays, texts = read_snapshot(self._path, ADVICE)
        try:
            saved = unpack_state(texts["state"], arrays)
        except (LookupError, TypeError, ValueError) as error:
            raise SpecdecError(
                f"{self._path} is damaged ({first_line(error)}). {ADVICE}"
            ) from error
        saved = FORMAT.parse(saved, self._path, ADVICE)
        if saved["outputs"] > recorded or self._learners.keys() - saved["states"].keys():
            return 0
        for name, learner in self._learners.items():
            learner.load_state_dict(saved["states"][name])
        return int(saved["outputs"])
