"""The record of a folder that `specdec quantize` wrote, and the checks on loading one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from specdec.errors import SpecdecError, first_line
from specdec.files import write_json
from specdec.kernels import Matrix
from specdec.weights.files import checksum, from_tensors
from specdec.weights.formats import matrix_type

FORMAT_VERSION = 1
RECORD = "quantize.json"
MARK = "specdec_quantized"  # in config.json, so that a lost record is noticed
CODED = ".coded."  # in the names of tensors that mlx-lm must not take for its own
REPAIR = "Copy it again, or run `specdec quantize` again to repair it."


@dataclass
class Record:
    source: dict[str, str]  # the model, its revision and the weights that were asked for
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each that is written
    matrices: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that are quantised

    @property
    def is_coded(self) -> bool:
        """Whether it has matrices that mlx-lm cannot read."""
        return any(matrix_type(about["mode"]) is not Matrix for about in self.matrices.values())

    def save(self, folder: Path) -> None:
        write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "Record":
        try:
            data = json.loads((folder / RECORD).read_bytes())
            if data.pop("format_version") > FORMAT_VERSION:
                raise SpecdecError(f"{folder} is from a newer specdec. Upgrade to load it.")
            return cls(dict(data["source"]), dict(data["files"]), dict(data["matrices"]))
        except SpecdecError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SpecdecError(
                f"{folder / RECORD} is missing or damaged ({first_line(error)}). Copy it again."
            ) from error

    def check(self, folder: Path) -> None:
        for name in sorted({*self.files, *(f.name for f in folder.glob("model*.safetensors"))}):
            if name not in self.files:
                raise SpecdecError(f"{folder / name} is no part of this model. Move it away.")
            if checksum(folder / name) != self.files[name]:
                raise SpecdecError(f"{folder / name} is missing or damaged. {REPAIR}")

    def attach(self, folder: Path, model: nn.Module) -> None:
        """Gives each module its coded matrix, and as its weight what that would expand to."""
        tensors: dict[str, Any] = {}
        for file in folder.glob("model*.safetensors"):
            tensors.update(mx.load(str(file)))  # type: ignore[arg-type]
        modules = dict(model.named_modules())
        for path in (
            name.partition(CODED)[0] for name in tensors if name.endswith(f"{CODED}weight")
        ):
            module = modules[path]
            module.coded = from_tensors(tensors, self.matrices[path], f"{path}{CODED}")
            weight = module.coded.dense()
            if weight.shape != module.weight.shape:
                raise ValueError(f"{path} has the shape {weight.shape}")
            module.weight = weight
        # mlx-lm was told to overlook missing tensors, and would leave their random values in place.
        for name in dict(tree_flatten(model.parameters())) if self.is_coded else ():
            if name not in tensors and name.replace(".weight", f"{CODED}weight") not in tensors:
                raise ValueError(f"{name} is missing")
