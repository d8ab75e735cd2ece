"""A list of the files that a job wrote, by which a later one knows them to be unchanged."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.store.files import json_text
from specdec.store.formats import FileFormat
from specdec.store.hashes import digest_of, digest_of_text

CHECKSUMS, FORMAT = "checksums.json", FileFormat(1)


def checksums_of(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Each file's digest, keyed by its path within the folder."""
    return {file.relative_to(folder).as_posix(): digest_of([file]) for file in sorted(files)}


def write_checksums(path: Path, checksums: Mapping[str, str]) -> None:
    FORMAT.write(path, {"files": checksums})


def read_checksums(path: Path) -> dict[str, str]:
    """Refuses a list that names anything outside its own folder."""
    advice = "Copy it again, or move it away."
    files = FORMAT.read(path, advice).get("files")
    if not isinstance(files, dict) or any(
        Path(name).is_absolute() or ".." in Path(name).parts for name in files
    ):
        raise SpecdecError(f"{path} is no list of checksums. {advice}")
    return files


def changed_files(folder: Path, checksums: Mapping[str, str]) -> list[Path]:
    """The listed files that are missing, or no longer match their checksums."""
    files = {folder / name: checksum for name, checksum in checksums.items()}
    return [f for f, checksum in files.items() if not _holds(f, checksum)]


def check_unchanged(folder: Path, advice: str) -> None:
    """Refuses a folder whose files are not as its job listed them. One with no list passes."""
    listing = folder / CHECKSUMS
    if listing.exists() and (changed := changed_files(folder, read_checksums(listing))):
        raise SpecdecError(
            f"{changed[0]} is missing or damaged. {advice} "
            f"If you changed it yourself, delete {CHECKSUMS}."
        )


def _holds(file: Path, checksum: str) -> bool:
    """JSON that git or an editor has only laid out anew, as with other line ends, is unchanged."""
    if file.is_file() and digest_of([file]) == checksum:
        return True
    with suppress(OSError, ValueError, RecursionError):
        return any(digest_of_text(file.name, text) == checksum for text in _as_written(file))
    return False


def _as_written(file: Path) -> list[str]:
    """The file's data, in each layout that a job may have given it."""
    if file.suffix == ".json":
        data = json.loads(file.read_bytes())
        return [json_text(data), json.dumps(data) + "\n"]
    if file.suffix == ".jsonl":
        lines = filter(bytes.strip, file.read_bytes().splitlines())
        return ["".join(json.dumps(json.loads(line)) + "\n" for line in lines)]
    return []
