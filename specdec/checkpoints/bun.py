"""What mlx-bun adds to a checkpoint: matrices in its trellis code, and a folded rotation."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.checkpoints.architecture import Architecture
from specdec.checkpoints.saved_model import Expand, Loaded
from specdec.errors import SpecdecError, first_line
from specdec.kernels import Matrix
from specdec.weights.formats.bun import CIRCLE, from_stored
from specdec.weights.formats.trellis import STATE_BITS

FOLD = "turboquant_fold.json"
QUANTIZATION = ("quantization", "quantization_config")  # mlx-bun writes the same under both
# For each setting of a trellis matrix, the values that can be decoded.
DECODED = {
    "bits": (2, 3, 4),
    "group_size": (CIRCLE,),
    "L": (STATE_BITS,),
    "code": ("1mad",),
    "axis": (0, 1),
}


def trellis_entries(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each module that is in the trellis code, under any of its names."""
    section = config.get("quantization")
    entries = section.items() if isinstance(section, dict) else ()
    return {k: v for k, v in entries if isinstance(v, dict) and v.get("mode") == "trellis"}


def open_trellis_model(
    architecture: Architecture, load: Callable[[Architecture, Expand], Loaded]
) -> Loaded:
    """mlx-lm is told of the affine matrices only, and gets a lazy dense stand-in for each other.
    The real one goes on the module as `coded`."""
    name, config = architecture.name, architecture.config
    entries, coded = trellis_entries(config), dict[int, tuple[mx.array, Matrix]]()

    def expand(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        is_float32 = not any(x.dtype == mx.bfloat16 for x in tensors.values())
        for path, entry in entries.items():
            if f"{path}.weight" in tensors:
                words, scales = tensors[f"{path}.weight"], tensors.pop(f"{path}.scales", None)
                scales = scales.astype(mx.float32) if is_float32 and scales is not None else scales
                matrix = _read_matrix(f"{path} of {name}", entry, words, scales)
                tensors[f"{path}.weight"] = stand_in = matrix.dense()
                coded[id(stand_in)] = stand_in, matrix
        return tensors

    affine = {k: v for k, v in config["quantization"].items() if k not in entries}
    model, loaded = load(Architecture(name, config | dict.fromkeys(QUANTIZATION, affine)), expand)
    for module in model.modules():  # by the array, since mlx-lm renames the tensors
        if found := coded.get(id(module.get("weight"))):
            module.coded = found[1]
    coded.clear()  # a model's modules are freed one by one, so nothing else may hold them
    return model, loaded


def _read_matrix(
    name: str, entry: dict[str, Any], words: mx.array, scales: mx.array | None
) -> Matrix:
    settings = {k: v for k, v in entry.items() if k not in ("mode", "trellis")}
    settings |= entry["trellis"] if isinstance(entry.get("trellis"), dict) else {}
    for key in DECODED | settings:
        value, known = settings.get(key), DECODED.get(key, ())
        if value not in known or isinstance(value, float):
            wanted = f"{key}={' or '.join(map(repr, known))}" if known else f"no {key}"
            raise SpecdecError(
                f"{name} is in mlx-bun's trellis code with {key}={repr(value)[:40]}, which specdec "
                f"cannot decode. Use a checkpoint with {wanted}."
            )
    bits, axis = settings["bits"], settings["axis"]
    circle_words = CIRCLE * bits // 32
    is_in_pieces = words.ndim == 3 and (bits, axis, words.shape[-1]) == (3, 0, 2 * circle_words)
    if (
        scales is None
        or words.dtype != mx.uint32
        or not (words.ndim == 2 or is_in_pieces)
        or words.shape[-1] % circle_words
        or words.shape[-2] % 64
        or scales.shape != (words.shape[-2],)
    ):
        raise SpecdecError(
            f"{name} has {words.dtype} codes of shape {list(words.shape)}, and "
            f"{'no scales' if scales is None else f'scales of shape {list(scales.shape)}'}. That "
            f"is no {bits}-bit layout of mlx-bun's trellis code that specdec can decode. "
            "Check that config.json and the weights belong together."
        )
    return from_stored(words, scales, bits, axis)


@dataclass(frozen=True)
class Fold:
    """The residual stream was multiplied by seeded signs, and then by MLX's Hadamard matrix."""

    file: Path
    seed: int
    size: int
    gain: tuple[float, ...] | None  # the final norm's, which is in the head. Older files lack it.

    @classmethod
    def read(cls, folder: Path) -> "Fold | None":
        if not (file := folder / FOLD).is_file():
            return None
        try:
            data = dict(json.loads(file.read_bytes()))
            seed, size, gain = data["seed"], data["hiddenSize"], data.get("final_gain")
            if type(seed) is not int or type(size) is not int:
                raise ValueError("seed and hiddenSize must be whole numbers")
            if gain is not None and not (len(gain) == size and all(map(math.isfinite, gain))):
                raise ValueError(f"final_gain must be {size} numbers")
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise SpecdecError(f"{file} is damaged ({cause}). Download it again.") from error
        fold = cls(file, seed, size, gain and tuple(gain))
        for key, wanted in (("r1", True), ("r2", False)):
            if (value := data.get(key, False)) is not wanted:
                raise fold.refusal(f"has {key}={json.dumps(value)[:40]}")
        if size < 1 or size // (size & -size) not in (1, 3, 5, 7) or size % 4:
            raise fold.refusal(f"has hiddenSize={size}, for which MLX has no Hadamard matrix")
        return fold

    def refusal(self, cause: str) -> SpecdecError:
        return SpecdecError(
            f"{self.file} {cause}, so specdec cannot undo mlx-bun's rotation. Use a newer "
            "checkpoint, or move the file away and use only drafters that read no taps."
        )

    def signs(self) -> mx.array:
        """SplitMix32's lowest bits."""
        golden = 0x9E3779B9
        x = np.arange(1, self.size + 1, dtype=np.uint32) * np.uint32(golden)
        x += np.uint32((self.seed ^ golden) % 2**32)
        x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
        x = (x ^ x >> 15) * np.uint32(0x735A2D97)
        return mx.array(np.where((x ^ x >> 15) & 1, -1, 1).astype(np.float32))

    def rotate(self, x: mx.array) -> mx.array:
        return mx.hadamard_transform(x * self.signs())
