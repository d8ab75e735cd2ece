"""The folder of a job whose first file is a small record of it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.store.formats import FileFormat
from specdec.store.job import JobFolder
from specdec.store.kinds import EXPORT, JobKind

FORMAT = FileFormat(1)


class RecordFolder(JobFolder):
    """A job overwrites an earlier record. Only a file that has `field` is taken for one."""

    def __init__(self, kind: JobKind, path: Path, field: str) -> None:
        super().__init__(path, {})
        self.kind, self._field = kind, field

    def saved_options(self) -> Mapping[str, Any] | None:
        with suppress(SpecdecError):
            return {} if self._field in FORMAT.read(self.first_file) else None
        return None

    def claim(self, fields: Mapping[str, Any]) -> None:
        """Writes the record, for a job that has further files to write before `finish`."""
        FORMAT.write(self.first_file, fields)

    def save(self, fields: Mapping[str, Any]) -> None:
        self.claim(fields)
        self.finish()


class ExportFolder(JobFolder):
    """Its record holds its options, which say what was exported."""

    kind = EXPORT

    def saved_options(self) -> dict[str, Any] | None:
        return FORMAT.read(self.first_file) if self.first_file.exists() else None

    def start(self) -> None:
        FORMAT.write(self.first_file, self.options)
