"""The folder of `specdec tune`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from specdec.costs.table import CostTable
from specdec.errors import SpecdecError
from specdec.store.job import JobFolder


class TuneFolder(JobFolder):
    """Any tuning may replace a table that was measured, but never one that somebody wrote."""

    holds = "a tuning"
    files = ("costs.json",)
    rivals = ("manifest.json", "generations.jsonl", "summary.json", "trace.json", "inputs.json")

    def __init__(self, path: Path) -> None:
        super().__init__(path, {})

    def saved_options(self) -> Mapping[str, Any] | None:
        with suppress(SpecdecError):
            return {} if CostTable.load(self.path / "costs.json").kind == "measured" else None
        return None
