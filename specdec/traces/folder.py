"""The folders of a trace and of a replay."""

from collections.abc import Mapping
from typing import Any

from specdec.file_format import FileFormat
from specdec.run_files import RECEIPT
from specdec.runs.folder import ConfiguredFolder
from specdec.saved_config import CONFIG

INPUTS, INPUTS_FORMAT = "inputs.json", FileFormat(1)


class TraceFolder(ConfiguredFolder):
    holds = "a trace"
    files = (CONFIG, INPUTS, "trace.parquet", "costs.json", "trace.json")
    rivals = ("manifest.json", "summary.json")

    def saved_inputs(self) -> Mapping[str, Any]:
        """An older trace recorded none."""
        file = self.path / INPUTS
        return INPUTS_FORMAT.read(file) if file.exists() else {}

    def start(self, inputs: Mapping[str, Any]) -> None:
        if self.is_finished:
            self.set_aside()
        self.save_options()
        INPUTS_FORMAT.write(self.path / INPUTS, inputs)


class ReplayFolder(ConfiguredFolder):
    holds = "a replay"
    files = (CONFIG, "costs.json", "rounds.parquet", RECEIPT, "summary.json")
    rivals = ("manifest.json", "trace.json", INPUTS)
