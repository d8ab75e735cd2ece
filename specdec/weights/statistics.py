"""What calibration measures: the mean square of each matrix's inputs over some text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from specdec.errors import SpecdecError, first_line
from specdec.store.files import write_bytes
from specdec.store.formats import FileFormat
from specdec.weights.files import serialise

FORMAT = FileFormat(1)


@dataclass(frozen=True)
class Statistics:
    # By the paths of the matrices that share the inputs, with spaces between. Each is bfloat16:
    # (inputs,), or (experts, inputs).
    mean_squares: dict[str, mx.array]
    tokens: int

    def by_path(self) -> dict[str, np.ndarray]:
        arrays = {paths: np.array(x.astype(mx.float32)) for paths, x in self.mean_squares.items()}
        return {path: x for paths, x in arrays.items() for path in paths.split()}

    @property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for path, x in sorted(self.by_path().items()):
            digest.update(path.encode() + x.tobytes())
        return digest.hexdigest()

    def save(self, file: Path) -> None:
        about = FORMAT.versioned({"tokens": self.tokens, "digest": self.digest})
        write_bytes(file, serialise(self.mean_squares, {"specdec": json.dumps(about)}))

    @classmethod
    def load(cls, file: Path) -> "Statistics":
        try:
            loaded: Any = mx.load(str(file), return_metadata=True)
            about = FORMAT.parse(json.loads(loaded[1]["specdec"]), file)
            found = cls(loaded[0], about["tokens"])
            if found.digest != about["digest"]:
                raise ValueError("its checksum differs")
        except (RuntimeError, ValueError, LookupError) as error:
            raise SpecdecError(f"{file} is damaged ({first_line(error)}).") from error
        return found
