"""What a run's drafters and gates have learned so far, kept until it ends so that it can resume."""

from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.numpy

from specdec.engine import Engine
from specdec.errors import SpecdecError, first_line
from specdec.file_format import FileFormat
from specdec.files import write_bytes
from specdec.speculation.state import pack_state, unpack_state

FORMAT = FileFormat(1)
ADVICE = "Delete it, and the run starts again."


class LearnedState:
    """One file holds every arm's state, so that a crash never leaves them at different outputs."""

    def __init__(self, path: Path, engines: Sequence[Engine]) -> None:
        self._path = path
        self._learners = [part for e in engines if e.drafter for part in (e.drafter, e.gate)]

    def save(self, outputs: int) -> None:
        """After exactly so many outputs."""
        if any(states := [learner.state_dict() for learner in self._learners]):
            text, arrays = pack_state(FORMAT.versioned({"outputs": outputs, "states": states}))
            write_bytes(self._path, safetensors.numpy.save(arrays, {"state": text}))

    def restore(self, recorded: int) -> int:
        """Returns how many of the `recorded` outputs stand. Any that came after the saved state are
        decoded again, and none is decoded by a drafter that has learned it already."""
        if not self._path.exists():
            return 0 if any(learner.state_dict() for learner in self._learners) else recorded
        try:
            with safetensors.safe_open(self._path, "numpy") as file:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                saved = unpack_state(file.metadata()["state"], arrays)
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise SpecdecError(
                f"{self._path} is damaged ({first_line(error)}). {ADVICE}"
            ) from error
        saved = FORMAT.parse(saved, self._path, ADVICE)
        if saved["outputs"] > recorded:
            return 0
        for learner, state in zip(self._learners, saved["states"], strict=True):
            learner.load_state_dict(state)
        return int(saved["outputs"])
