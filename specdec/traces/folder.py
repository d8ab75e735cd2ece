"""The folders of a trace and of a replay."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec.errors import SpecdecError
from specdec.options.saved import REPLAY_OPTIONS, write_config
from specdec.runs.folder import ConfiguredFolder
from specdec.runs.writer import write_rounds
from specdec.store.checksums import CHECKSUMS
from specdec.store.kinds import (
    COSTS,
    INPUTS,
    RECEIPT,
    REPLAY,
    ROUNDS,
    SUMMARY,
    SUMMARY_FORMAT,
    TRACE,
)
from specdec.traces.simulate import Replay
from specdec.traces.store import load_trace


class TraceFolder(ConfiguredFolder):
    kind = TRACE

    def saved_inputs(self) -> Mapping[str, Any] | None:
        """An older trace has only those that its other files name."""
        if (self.path / INPUTS).exists():
            return super().saved_inputs()
        with suppress(SpecdecError):
            trace = load_trace(self.path)
            revision = trace.costs.key.get("model_revision")
            return {"model_revision": revision, "drafter_key": trace.about.drafter_key}
        return None

    def check_results(self) -> None:
        load_trace(self.path)

    def start(self, inputs: Mapping[str, Any]) -> None:
        if self.is_finished or (self.path / CHECKSUMS).exists():
            self.set_aside()
        self.save_options()
        self.save_inputs(inputs)


class ReplayFolder(ConfiguredFolder):
    """Its own options say which replay it is. It only reports those of its trace."""

    kind = REPLAY

    def saved_options(self) -> Mapping[str, Any] | None:
        saved = super().saved_options()
        return saved and {**self.options, **{name: saved.get(name) for name in REPLAY_OPTIONS}}

    def save(self, result: Replay) -> None:
        for name in (SUMMARY, RECEIPT, CHECKSUMS):  # none may stand beside another replay's rounds
            (self.path / name).unlink(missing_ok=True)
        write_config(self.path, self._given)  # afresh, since the trace may have been made again
        result.costs.save(self.path / COSTS)
        write_rounds(self.path / ROUNDS, result.round_rows)
        SUMMARY_FORMAT.write(self.path / SUMMARY, result.summary())
        self.finish()
