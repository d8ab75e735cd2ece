"""The folder that `specdec export` writes, for a drafter or a target."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.store.formats import FileFormat
from specdec.store.job import JobFolder

RECORD, FORMAT = "export.json", FileFormat(1)


class ExportFolder(JobFolder):
    holds = "an export"
    starts_empty = True

    def __init__(self, path: Path, source: Mapping[str, Any], *weights: str) -> None:
        super().__init__(path, source)
        self.files = (RECORD, *weights, "config.json")

    def saved_options(self) -> dict[str, Any] | None:
        return FORMAT.read(self.path / RECORD) if (self.path / RECORD).exists() else None

    def start(self) -> None:
        FORMAT.write(self.path / RECORD, self.options)
