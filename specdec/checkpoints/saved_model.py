"""The record of a folder that `specdec quantize` wrote, and the checks on loading one."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from specdec.errors import SpecdecError, first_line
from specdec.store.formats import FileFormat
from specdec.store.kinds import QUANTIZE_RECORD
from specdec.weights.files import checksum, from_tensors

FORMAT = FileFormat(1)
MARK = "specdec_quantized"  # this key of config.json shows that a record is missing
CODED = ".coded."  # this marks the tensors that mlx-lm must not take for its own
REPAIR = "Copy it again, or run `specdec quantize` again to repair it."

Expand = Callable[[dict[str, mx.array]], dict[str, mx.array]]
Loaded = tuple[nn.Module, dict[str, Any]]


@dataclass
class Record:
    source: dict[str, str]  # the model, its revision and digest, and the format that was asked for
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each that is written
    matrices: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that are quantised

    def save(self, folder: Path) -> None:
        FORMAT.write(folder / QUANTIZE_RECORD, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Record":
        data = FORMAT.read(folder / QUANTIZE_RECORD)
        try:
            return cls(dict(data["source"]), dict(data["files"]), dict(data["matrices"]))
        except (ValueError, LookupError, TypeError) as error:
            raise SpecdecError(
                f"{folder / QUANTIZE_RECORD} is damaged ({first_line(error)}). Copy it again."
            ) from error

    def check(self, folder: Path) -> None:
        for name in sorted({*self.files, *(f.name for f in folder.glob("model*.safetensors"))}):
            if name not in self.files:
                raise SpecdecError(f"{folder / name} is no part of this model. Move it away.")
            if checksum(folder / name) != self.files[name]:
                raise SpecdecError(f"{folder / name} is missing or damaged. {REPAIR}")

    def open_model(self, load: Callable[[Expand], Loaded]) -> Loaded:
        """Loads a model in formats that mlx-lm does not know. mlx-lm gets a lazy dense stand-in for
        each such matrix, which is never evaluated. The real one goes on the module as `coded`."""
        coded = {}

        def expand(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
            for path, about in self.matrices.items():
                if f"{path}{CODED}weight" in tensors:
                    coded[path] = from_tensors(tensors, about, f"{path}{CODED}")
            plain = {name: tensor for name, tensor in tensors.items() if CODED not in name}
            return plain | {f"{path}.weight": matrix.dense() for path, matrix in coded.items()}

        model, config = load(expand)
        modules = dict(model.named_modules())
        while coded:
            path, matrix = coded.popitem()
            modules[path].coded = matrix
        return model, config
