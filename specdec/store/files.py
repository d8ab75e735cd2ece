"""Writes that a crash never leaves half done, file locks, and the place of the cache."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specdec.errors import SpecdecError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, data: object) -> None:
    write_text(path, json_text(data))


def json_text(data: object) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def append_line(path: Path, data: object) -> None:
    """A crash may cut the line short. `read_lines` leaves such a line out."""
    with path.open("ab") as file:
        file.write(json.dumps(data).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> Iterator[Any]:
    """What `append_line` wrote, up to the first line that is not whole."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for line in file:
            yield json.loads(line)


@contextmanager
def locking(path: Path, waits: bool = False) -> Iterator[bool]:
    """Yields False if another holds the lock on this file. A process that dies lets go of it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path).acquire(blocking=waits))
            is_held = True
        except Timeout:
            is_held = False
        yield is_held


def keep_out_of_git(folder: Path) -> None:
    """Makes git ignore a folder of another program's logs, which name the user's paths and host."""
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", "*\n")


def check_is_folder(folder: Path, option: str = "output_dir") -> None:
    if folder.exists() and not folder.is_dir():
        raise SpecdecError(f"{folder} is a file. Choose a folder for {option}.")


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specdec" / name
