"""AWQ (Lin et al., 2024): enlarges the weights of large inputs, so that they round more finely.

The norm or the matrix that makes those inputs shrinks them to match, so the model's function, its
residual stream and its tensors' names are unchanged.
"""

from collections.abc import Callable, Iterator

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from specdec.target.families import find_family
from specdec.target.families.builder import QKV, gain_offset
from specdec.target.families.qwen3_5 import DELTA_INPUTS

EXPONENT = 0.3  # an input's scale is its root mean square to this power
MAX_SCALE = 16.0  # up or down, so that float16 weights and activations stay in range

ATTENTION = (*QKV, "self_attn.qkv_proj")


def scale_inputs(
    model: nn.Module, importance: dict[str, np.ndarray], is_calibrated: Callable[[str], bool]
) -> None:
    """Rescales the model (lazily) and `importance` in place. Skips a model on the generic path."""
    if not find_family(model):
        return
    modules = dict(model.named_modules())
    for source, readers in _sites(modules):
        are_floats = not any(
            "scales" in modules[p] or hasattr(modules[p], "coded") for p in [source, *readers]
        )
        if are_floats and all(map(is_calibrated, readers)):
            scales = _shrink(modules[source], _scales(importance[readers[0]]))
            for path in readers:
                weight = modules[path].weight
                modules[path].weight = (weight * scales).astype(weight.dtype)
                importance[path] = importance[path] / np.asarray(scales) ** 2


def _sites(modules: dict[str, nn.Module]) -> Iterator[tuple[str, list[str]]]:
    """Yields the path of each module whose output only matrices read, and those matrices' paths."""
    for path, layer in modules.items():
        if "input_layernorm" in layer:
            gemma = "pre_feedforward_layernorm"
            mlp_norm = gemma if gemma in layer else "post_attention_layernorm"
            for source, readers in [
                ("input_layernorm", ATTENTION + DELTA_INPUTS),
                (mlp_norm, ("mlp.gate_proj", "mlp.up_proj", "mlp.gate_up_proj")),
                ("mlp.up_proj", ("mlp.down_proj",)),
            ]:
                paths = (f"{path}.{name}" for name in readers)
                found = [reader for reader in paths if reader in modules]
                if found and f"{path}.{source}" in modules:
                    yield f"{path}.{source}", found


def _scales(mean_squares: np.ndarray) -> mx.array:
    logs = EXPONENT / 2 * np.log(mean_squares.astype(np.float64) + 1e-30)
    scales = np.exp(logs - np.median(logs)).clip(1 / MAX_SCALE, MAX_SCALE)
    return mx.array(scales.astype(np.float32))


def _shrink(source: nn.Module, scales: mx.array) -> mx.array:
    """Divides the module's outputs by `scales`. Returns the divisors that really apply, which for
    a norm differ a little, because its new gain is rounded."""
    dtype, offset = source.weight.dtype, gain_offset(source)
    before = source.weight.astype(mx.float32) + offset if offset else source.weight
    shrunk = (before.T / scales).T
    source.weight = (shrunk - offset if offset else shrunk).astype(dtype)
    if "bias" in source:
        source.bias = (source.bias / scales).astype(source.bias.dtype)
    if before.ndim > 1:
        return scales
    after = source.weight.astype(mx.float32) + offset
    return mx.where(after == 0, scales, before.astype(mx.float32) / after)
