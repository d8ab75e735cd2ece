"""Hashes every byte of files, and remembers the result for large ones."""

import hashlib
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from specdec.store.files import cache_folder, write_text

LARGE = 32 << 20  # bytes; a smaller file is hashed in a few milliseconds
# Some file systems keep times to 2 s, so a file this fresh can change again and keep its times.
SETTLED_NS = 3 * 10**9


def digest_of(files: Iterable[Path]) -> str:
    """One hash of the files' names and contents. It does not depend on their folder."""
    return _joined((file.name, _file_digest(file)) for file in files)


def digest_of_text(name: str, text: str) -> str:
    """What `digest_of` gives for one file with this name and text."""
    return _joined([(name, xxhash.xxh3_128_hexdigest(text.encode()))])


def _joined(digests: Iterable[tuple[str, str]]) -> str:
    joined = "".join(f"{name}\0{digest}\0" for name, digest in digests)
    return xxhash.xxh3_128_hexdigest(os.fsencode(joined))


def _file_digest(file: Path) -> str:
    stat = file.stat()
    if stat.st_size < LARGE or time.time_ns() - stat.st_ctime_ns < SETTLED_NS:
        return _hash(file)
    # Every write moves ctime, which no program can set back.
    state = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    key = xxhash.xxh3_128_hexdigest(os.fsencode(f"{file.resolve()}{state}"))
    note = cache_folder("digests") / key
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", known := note.read_text()):
            return known
    digest = _hash(file)
    with suppress(OSError):  # a cache that cannot be written costs only time
        write_text(note, digest)
    return digest


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
