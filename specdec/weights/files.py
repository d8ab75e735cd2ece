"""Matrices as tensors of a safetensors file, and the checksums that guard such files."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.kernels import Matrix
from specdec.weights.formats import matrix_type

PARTS = ("weight", "scales", "biases", "table", "global_scale")


def to_tensors(m: Matrix, prefix: str = "") -> tuple[dict[str, mx.array], dict[str, Any]]:
    """The matrix's arrays, without the layer's `bias`, and the metadata for `from_tensors`."""
    arrays = {f"{prefix}{part}": x for part in PARTS if (x := getattr(m, part)) is not None}
    return arrays, {"mode": m.mode, "bits": m.bits, "group_size": m.group_size}


def from_tensors(
    tensors: Mapping[str, mx.array], about: Mapping[str, Any], prefix: str = ""
) -> Matrix:
    arrays: dict[str, Any] = {part: tensors.get(f"{prefix}{part}") for part in PARTS}
    return matrix_type(about["mode"])(**arrays, **about)


def serialise(tensors: dict[str, mx.array], metadata: dict[str, str]) -> bytes:
    file = io.BytesIO()
    mx.save_safetensors(file, tensors, metadata)
    return file.getvalue()


def checksum(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None
