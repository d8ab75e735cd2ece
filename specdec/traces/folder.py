"""The folders of a trace and of a replay."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec.errors import SpecdecError
from specdec.options.saved import CONFIG, REPLAY_OPTIONS, write_config
from specdec.runs.folder import ConfiguredFolder
from specdec.store.checksums import CHECKSUMS
from specdec.store.job import INPUTS
from specdec.store.kinds import RECEIPT
from specdec.traces.store import load_trace


class TraceFolder(ConfiguredFolder):
    holds = "a trace"
    files = (CONFIG, INPUTS, "trace.parquet", "costs.json", "trace.json")
    results = files[1:]
    rivals = ("manifest.json", "summary.json")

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

    holds = "a replay"
    files = (CONFIG, "costs.json", "rounds.parquet", RECEIPT, "summary.json")
    rivals = ("manifest.json", "trace.json", INPUTS)

    def saved_options(self) -> Mapping[str, Any] | None:
        saved = super().saved_options()
        return saved and {**self.options, **{name: saved.get(name) for name in REPLAY_OPTIONS}}

    def save_options(self) -> None:
        """Over any that are there, since the trace may have been made again."""
        write_config(self.path, self._given)

    def start(self) -> None:
        """An earlier summary must never stand beside new rounds."""
        (self.path / "summary.json").unlink(missing_ok=True)
        self.save_options()
