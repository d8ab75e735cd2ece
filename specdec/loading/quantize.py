"""Saves a model in another weight format, a layer at a time."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from specdec.calibration import find_calibration
from specdec.checkpoints.adapter import adapted_digest, open_adapted
from specdec.checkpoints.checkpoint import ROTATION, Checkpoint, find_checkpoint
from specdec.checkpoints.saved_model import CODED, FORMAT, MARK, Record
from specdec.errors import SpecdecError
from specdec.kernels import Matrix, select_kernels
from specdec.store.files import write_bytes
from specdec.store.job import JobFolder, hold
from specdec.store.kinds import QUANTIZED
from specdec.system.progress import progress_bar
from specdec.target.build import encoder_threads
from specdec.target.families import find_family
from specdec.target.generic.modules import STAND_INS
from specdec.target.rotation import RotatedCheckpoint, untied
from specdec.weights import Converter
from specdec.weights.files import checksum, serialise, to_tensors
from specdec.weights.formats import matrix_type

log = logging.getLogger(__name__)


class ModelFolder(JobFolder):
    kind = QUANTIZED

    def saved_options(self) -> dict[str, Any] | None:
        if not self.first_file.exists():
            return None
        # An older record has no digest, and is known by its revision alone.
        source = {"digest": self.options["digest"]} | Record.load(self.path).source
        return {name: source.get(name) for name in self.options}

    def resume(self, model: str) -> Record:
        if not self.first_file.exists():
            Record({"model": model, **self.options}).save(self.path)
        return Record.load(self.path)


def quantize(
    path: str,
    weights: str,
    folder: Path,
    threads: int | None = None,
    *,
    kernels: str = "auto",
    adapter: str | None = None,
    calibration: str | None = None,
    rotate: bool = False,
) -> Record:
    """Resumes from what `folder` holds. config.json comes last, so a partial model never loads."""
    chosen = select_kernels(kernels, threads)
    converter = Converter(weights, caches=False, encoders=encoder_threads(chosen, threads))
    if rotate and adapter is not None:
        raise SpecdecError("Merge the adapter first, with target.weights=stored. Then rotate that.")
    if weights == "stored" and adapter is None and not rotate:
        raise SpecdecError("There is nothing to convert. Choose a format, as in target.weights=q4.")
    checkpoint = find_checkpoint(path)
    checkpoint = RotatedCheckpoint.of(checkpoint, chosen) if rotate else checkpoint
    calibrated = find_calibration(checkpoint, adapter, converter, calibration, chosen)
    model, _, revision = open_adapted(checkpoint, adapter)
    converter.meet(model)
    name = os.path.basename(os.path.abspath(path)) if os.path.isdir(path) else checkpoint.name

    digest = calibrated.digest if calibrated else adapted_digest(checkpoint, adapter)
    job = ModelFolder(folder, {"revision": revision, "digest": digest, "weights": weights})
    with hold(job, threads=chosen.cpu_threads):
        if calibrated:
            calibrated.apply(model, converter)
        record = job.resume(name)
        _write_shards(model, converter, folder, record)
        _write_the_rest(checkpoint, folder, record)
        job.finish()
    return record


def _write_shards(model: nn.Module, converter: Converter, folder: Path, record: Record) -> None:
    leaves = {path: m for path, m in model.named_modules() if type(m) in STAND_INS}
    may_cast = getattr(model, "cast_predicate", None) or (lambda name: True)
    # As on load, only the generic path follows the model's `quant_predicate`.
    is_tuned = find_family(model)
    advise = (not is_tuned and getattr(model, "quant_predicate", None)) or (lambda *_: True)
    shards: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, array in dict(tree_flatten(model.parameters())).items():
        owner = name.rpartition(".")[0]
        layer = re.match(r".*?\.\d+(?=\.)", name)
        shard = shards[layer[0] if layer else owner if owner in leaves else ""]
        if owner in leaves:
            shard[owner] = leaves[owner]
        else:
            casts = mx.issubdtype(array.dtype, mx.floating) and may_cast(name)
            shard[name] = converter.vector(array) if casts else array
    leaves.clear()

    with progress_bar("Quantising", "parts") as progress:
        for number, shard in enumerate(shards.values(), start=1):
            file = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            if file.name not in record.files or checksum(file) != record.files[file.name]:
                if file.name in record.files:
                    log.warning("%s is missing or damaged, so it is written again.", file)
                tensors = _tensors(shard, lambda p, m: converter.matrix(m, advise(p, m)), record)
                write_bytes(file, data := serialise(tensors, {"format": "mlx"}))
                record.files[file.name] = hashlib.sha256(data).hexdigest()
                record.save(folder)
            for part in shard.values():  # so that the model never sits whole in memory
                if isinstance(part, nn.Module):
                    part.clear()
            progress(number, len(shards))


def _tensors(
    shard: dict[str, Any], convert: Callable[[str, nn.Module], Matrix], record: Record
) -> dict[str, mx.array]:
    """MLX's own formats keep their names, so that mlx-lm loads a model that has no others."""
    tensors = {}
    for path, part in shard.items():
        if isinstance(part, mx.array):
            tensors[path] = part
            continue
        matrix = convert(path, part)
        arrays, about = to_tensors(matrix, f"{path}." if type(matrix) is Matrix else path + CODED)
        tensors |= arrays | ({} if matrix.bias is None else {f"{path}.bias": matrix.bias})
        if matrix.scales is not None:
            record.matrices[path] = about
    return tensors


def _write_the_rest(checkpoint: Checkpoint, folder: Path, record: Record) -> None:
    names = checkpoint.copy_settings(folder)
    config: dict[str, Any] = checkpoint.read_config() | {MARK: FORMAT.version}
    if isinstance(checkpoint, RotatedCheckpoint):
        write_bytes(folder / ROTATION, checkpoint.rotation.serialised())
        names, config = [*names, ROTATION], untied(config)
    record.files |= {name: checksum(folder / name) or "" for name in names}
    for section in (config, config.get("text_config") or {}):
        for key in ("quantization", "quantization_config", "_name_or_path"):
            section.pop(key, None)
    mlx_formats = {p: m for p, m in record.matrices.items() if matrix_type(m["mode"]) is Matrix}
    if mlx_formats:
        config["quantization"] = next(iter(mlx_formats.values())) | mlx_formats
    data = json.dumps(config, indent=2).encode() + b"\n"
    record.files["config.json"] = hashlib.sha256(data).hexdigest()
    record.save(folder)
    write_bytes(folder / "config.json", data)
