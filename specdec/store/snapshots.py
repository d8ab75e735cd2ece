"""The file that a stopped job resumes from: arrays and text, with a digest of both."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from specdec.errors import SpecdecError, first_line
from specdec.store.files import write_bytes

DIGEST = "digest"  # a key of the metadata, which files from before release 0.3 lack

Arrays = dict[str, np.ndarray]


def write_snapshot(path: Path, arrays: Arrays, texts: Mapping[str, str]) -> None:
    write_bytes(path, safetensors.numpy.save(arrays, {**texts, DIGEST: _digest(arrays, texts)}))


def read_snapshot(path: Path, advice: str) -> tuple[Arrays, dict[str, str]]:
    """Refuses a file that is not as it was written. `advice` ends that message."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            texts = dict(file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise SpecdecError(f"{path} is damaged ({first_line(error)}). {advice}") from error
    if DIGEST in texts and texts.pop(DIGEST) != _digest(arrays, texts):
        raise SpecdecError(f"{path} is damaged (it has changed since it was written). {advice}")
    return arrays, texts


def _digest(arrays: Arrays, texts: Mapping[str, str]) -> str:
    layout = {name: [x.dtype.str, x.shape] for name, x in arrays.items()}
    digest = xxhash.xxh3_128(json.dumps([texts, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
