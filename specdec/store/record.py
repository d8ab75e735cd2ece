"""The folder of a command that leaves one file, and only if it is given an output_dir."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.store.formats import FileFormat
from specdec.store.job import JobFolder

Save = Callable[[Mapping[str, Any]], None]


class RecordFolder(JobFolder):
    """A job overwrites an earlier record, but only if it parses as `format` and has `field`."""

    holds = "a record"

    def __init__(self, path: Path, name: str, format: FileFormat, field: str, *others: str) -> None:
        super().__init__(path, {})
        self.files, self._file = (name, *others), path / name
        self._format, self._field = format, field

    def saved_options(self) -> Mapping[str, Any] | None:
        with suppress(SpecdecError):
            return {} if self._field in self._format.read(self._file) else None
        return None

    @contextmanager
    def saving(self, is_wanted: bool) -> Iterator[Save]:
        """Yields the function that writes the record."""
        if not is_wanted:
            yield lambda fields: None
            return
        with self:
            yield lambda fields: self._format.write(self._file, fields)
            self.finish()
