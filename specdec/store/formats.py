"""The one reader of files that have a `format_version`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.store.files import write_json

Fields = dict[str, Any]
Migration = Callable[[Fields], Fields]


@dataclass(frozen=True)
class FileFormat:
    """Reads every version up to `version`, as the fields of the newest.

    A field may be added with no new version. So each migration runs on every file, and must leave
    one that has its fields as it is.
    """

    version: int
    migrations: Sequence[Migration] = ()

    def read(self, path: Path, advice: str = "Copy it again.") -> Fields:
        """Reads a JSON file. `advice` ends the error message if the file is damaged."""
        try:
            data = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError, RecursionError) as error:
            cause = "there is no such file" if isinstance(error, OSError) else first_line(error)
            raise SpecdecError(f"{path} is missing or damaged ({cause}). {advice}") from error
        return self.parse(data, path, advice)

    def parse(self, data: object, source: object, advice: str = "Copy it again.") -> Fields:
        """Migrates data that was read from `source`, and drops its `format_version`."""
        fields = dict(data) if isinstance(data, dict) else {}
        version = fields.pop("format_version", None)
        if not isinstance(version, int | float) or version < 1 or version % 1:
            raise SpecdecError(f"{source} has no whole number as its format_version. {advice}")
        if version > self.version:
            raise SpecdecError(
                f"{source} is from a newer specdec (format {version}). Upgrade to read it."
            )
        for migrate in self.migrations:
            fields = migrate(fields)
        return fields

    def versioned(self, fields: Mapping[str, Any]) -> Fields:
        return {"format_version": self.version, **fields}

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_json(path, self.versioned(fields))


def filling(**absent: Any) -> Migration:
    """A migration that adds these fields, with these values, to a file that lacks them."""
    return lambda fields: fields | {k: v for k, v in absent.items() if k not in fields}
