"""Merges a low-rank adapter into a model: a folder from `mlx_lm.lora`, or a drafter's own."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.utils import load_adapters

from specdec.checkpoints.checkpoint import Checkpoint, check_whole
from specdec.errors import SpecdecError, first_line
from specdec.store.hashes import digest_of
from specdec.weights.converter import read_matrix

FILES = ("adapter_config.json", "adapters.safetensors")


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds up @ down to matrices. `factors` maps a matrix's path to `down` (rank, inputs) and
    `up` (outputs, rank)."""

    factors: Mapping[str, tuple[mx.array, mx.array]]
    digest: str


Adapter = str | os.PathLike[str] | LowRankUpdate


def open_adapted(
    checkpoint: Checkpoint, adapter: Adapter | None
) -> tuple[nn.Module, dict[str, Any], str]:
    """The model with any adapter merged in, its config, and the revision that names the two."""
    model, config = checkpoint.open_model()
    suffix = "" if adapter is None else f"+{merge_adapter(model, adapter)}"
    return model, config, checkpoint.revision + suffix


def adapted_digest(checkpoint: Checkpoint, adapter: Adapter | None) -> str:
    """What `Target.digest` will be, found without loading the model."""
    if adapter is None:
        return checkpoint.digest
    if isinstance(adapter, LowRankUpdate):
        return f"{checkpoint.digest}+{adapter.digest}"
    folder = _find_adapter(adapter)
    return f"{checkpoint.digest}+{digest_of(folder / name for name in FILES)}"


def merge_adapter(model: nn.Module, adapter: Adapter) -> str:
    """Returns the adapter's fingerprint. Adapted matrices come out unquantised, since rounding
    them to the base's few bits would lose much of the change."""
    if isinstance(adapter, LowRankUpdate):
        _merge_update(model, adapter)
        return adapter.digest
    fingerprint = _load_folder(model, adapter)
    merged = [(p, m.fuse(dequantize=True)) for p, m in model.named_modules() if "lora_a" in m]
    if merged:
        model.update_modules(tree_unflatten(merged))
    model.eval()
    return fingerprint


def _merge_update(model: nn.Module, update: LowRankUpdate) -> None:
    modules, merged = dict(model.named_modules()), []
    for path, (down, up) in update.factors.items():
        base = read_matrix(modules[path]).dense()
        layer = nn.Linear(1, 1, bias=False)
        change = up.astype(mx.float32) @ down.astype(mx.float32)
        layer.weight = (base + change).astype(base.dtype)
        if "bias" in modules[path]:
            layer.bias = modules[path].bias
        merged.append((path, layer))
    model.update_modules(tree_unflatten(merged))


def _load_folder(model: nn.Module, path: str | os.PathLike[str]) -> str:
    folder = _find_adapter(path)
    check_whole(folder / FILES[1])
    try:
        load_adapters(model, str(folder))
    except Exception as error:  # a bad config can raise anything
        raise SpecdecError(
            f"Cannot apply the adapter {path} ({first_line(error)}). "
            "Check that it was trained for this model."
        ) from error
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in FILES)).hexdigest()[:16]


def _find_adapter(path: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.expanduser(path))
    for name in FILES:
        if not (folder / name).is_file():
            raise SpecdecError(f"{path} has no {name}. Give the folder that mlx_lm.lora wrote.")
    return folder
