"""Refuses a model that cannot fit in memory, before its weights are downloaded."""

from functools import partial

import mlx.core as mx

from specdec.checkpoints.checkpoint import Checkpoint, find_checkpoint
from specdec.errors import SpecdecError
from specdec.system.memory import memory_size
from specdec.weights import Converter


def fetch_checkpoint(source: str, weights: str) -> Checkpoint:
    """`find_checkpoint`, for a model that is to be loaded in this format."""
    return find_checkpoint(source, partial(_check_fits, Converter(weights)))


def _check_fits(converter: Converter, checkpoint: Checkpoint, file_bytes: int) -> None:
    """Leaves out scales and caches, so that only a model with no chance is refused."""
    needed = file_bytes
    if converter.base:
        needed = file_bytes * converter.base.bits // _stored_bits(checkpoint)
    if needed > (free := memory_size() - mx.get_active_memory()):
        raise SpecdecError(
            f"{checkpoint.name} needs about {needed / 1e9:.3g} GB with weights={converter.name}, "
            f"and this machine has {free / 1e9:.3g} GB for it, so it was not downloaded. "
            "Choose a smaller model, or weights with fewer bits."
        )


def _stored_bits(checkpoint: Checkpoint) -> int:
    """A checkpoint that does not say is taken for float32, which gives the fewest weights."""
    config = checkpoint.read_config()
    for section in (config, config.get("text_config")):
        match section:
            case {"quantization": {"bits": int(bits)}} if bits > 0:
                return bits
            case {"dtype": "bfloat16" | "float16"} | {"torch_dtype": "bfloat16" | "float16"}:
                return 16
    return 32
