"""Keeps slow encodings between loads, a matrix a file."""

import functools
import hashlib
import json
import logging
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from specdec.kernels import Matrix
from specdec.store.files import cache_folder, write_bytes
from specdec.weights.files import from_tensors, serialise, to_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # raise it when an encoder's results or the files' names change


def contents_key(name: str, weight: mx.array) -> str:
    source = hashlib.sha256(f"{name} {weight.shape} {weight.dtype}".encode())
    source.update(np.asarray(mx.contiguous(weight.view(mx.uint8))).data)
    return source.hexdigest()[:32]


def cached(key: str, encode: Callable[[], Matrix], writes: bool) -> Matrix:
    """Loads the matrix for `key`, or encodes it. A file's name is its checksum, to show damage."""
    folder = cache_folder("weights") / f"{FORMAT_VERSION}-{key}"
    for file in sorted(folder.glob("*.safetensors")):
        with suppress(OSError):
            if _checksum(file) == file.stem:
                loaded: Any = mx.load(str(file), return_metadata=True)
                return from_tensors(loaded[0], json.loads(loaded[1]["matrix"]))
            log.warning("The cached weights %s are damaged, so they are encoded again.", file)
            file.unlink()
    matrix = encode()
    if writes:
        tensors, about = to_tensors(matrix)
        data = serialise(tensors, {"matrix": json.dumps(about)})
        try:
            write_bytes(folder / f"{xxhash.xxh3_128_hexdigest(data)}.safetensors", data)
        except OSError as error:
            _warn_once(error.strerror)
    return matrix


def _checksum(file: Path) -> str | None:
    """Maps the file, since a copy of it would take longer than the hash."""
    if not file.stat().st_size:
        return None
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
        return xxhash.xxh3_128_hexdigest(data)


@functools.cache
def _warn_once(cause: str | None) -> None:
    log.warning("Cannot cache the encoded weights (%s). Set XDG_CACHE_HOME.", cause)
