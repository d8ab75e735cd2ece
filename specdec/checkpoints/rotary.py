"""RoPE's frequencies under each scaling rule, and modules that apply them in mlx-lm's models."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.smollm3 import NoPE

from specdec.kernels import Rope

# Dynamic scaling begins past the context, and text gives M-RoPE's three axes the same position.
UNSCALED = ("default", "dynamic", "mrope")
ROPE_TYPES = (*UNSCALED, "linear", "proportional", "llama3", "yarn", "longrope")
MROPE_SECTIONS = {  # transformers' defaults
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), (16, 24, 24)),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), (24, 20, 20)),
    "qwen3_5_text": (11, 11, 10),
}


def scaled_rope(
    settings: dict[str, Any], dims: int, longest: int, interleaved: bool, is_long: bool = False
) -> Rope:
    """`settings` is a `rope_parameters` section, and `longest` is `max_position_embeddings`.

    `is_long` asks for longrope's second set of factors.
    """
    kind, scale = settings["rope_type"], 1.0
    frequencies = float(settings["rope_theta"]) ** -(np.arange(0, dims, 2) / dims)
    if kind in ("linear", "proportional"):
        frequencies /= settings.get("factor", 1.0)
    if kind == "proportional":
        frequencies[int(settings.get("partial_rotary_factor", 1.0) * dims // 2) :] = 0
    elif kind in ("llama3", "yarn", "longrope"):
        original = settings["original_max_position_embeddings"]
        factor = settings.get("factor") or longest / original
        if kind == "longrope":
            length = "long" if is_long else "short"
            frequencies /= np.array(settings[f"{length}_factor"], float)
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            scale = settings.get(f"{length}_mscale") or settings.get("attention_factor") or usual
        else:
            turns = original * frequencies / (2 * math.pi)  # each pair's, over the old context
            slowed = (
                _llama3_ramp(settings, turns) if kind == "llama3" else _yarn_ramp(settings, dims)
            )
            frequencies *= 1 - slowed + slowed / factor
            scale = _yarn_scale(settings, factor) if kind == "yarn" else 1.0
    if not (np.isfinite(frequencies).all() and frequencies[0] > 0 and 0 < scale < math.inf):
        raise ValueError("RoPE's frequencies and scale must be above 0")
    return Rope(tuple(frequencies.tolist()), float(scale), interleaved)


def _llama3_ramp(settings: dict[str, Any], turns: np.ndarray) -> np.ndarray:
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def _yarn_ramp(settings: dict[str, Any], dims: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / (2 * math.pi * times)
        return dims / 2 * math.log(wavelength, settings["rope_theta"])

    low = pair_that_turns(settings.get("beta_fast") or 32)
    high = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    return np.clip((np.arange(dims // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_scale(settings: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    mscale, of_all = settings.get("mscale"), settings.get("mscale_all_dim")
    usual = (1 + growth * mscale) / (1 + growth * of_all) if mscale and of_all else 1 + growth
    return settings.get("attention_factor") or usual


def rope_axes(settings: dict[str, Any], kind: str) -> tuple[int, ...]:
    """mRoPE: whether each pair follows time (0), height (1) or width (2). Empty for plain RoPE."""
    if not (sections := settings.get("mrope_section") or MROPE_SECTIONS.get(kind)):
        return ()
    if kind.startswith("qwen2"):
        return tuple(axis for axis, size in enumerate(sections) for _ in range(size))
    return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(sum(sections)))


def read_rope(module: nn.Module) -> Rope:
    """What one of mlx-lm's RoPE modules computes."""
    if isinstance(module, NoPE):
        return Rope(())
    if "_freqs" in module:  # llama3, yarn, longrope, proportional
        frequencies = 1 / np.array(module["_freqs"])
    else:
        # Dynamic NTK scaling begins past the model's context, which is refused anyway.
        exponents = np.arange(0, module.dims, 2) / module.dims
        frequencies = getattr(module, "scale", 1.0) * float(module.base) ** -exponents
    return Rope(
        tuple(frequencies.tolist()),
        scale=getattr(module, "mscale", getattr(module, "_scale", 1.0)),
        interleaved=getattr(module, "traditional", False),
    )


class Rotary(nn.Module):
    """Has the attributes of mlx-lm's scaled RoPE modules, so `read_rope` reads it too."""

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self._freqs = 1 / mx.array(rope.frequencies, mx.float32)
        mx.eval(self._freqs)
        self.dims, self.mscale = 2 * len(rope.frequencies), rope.scale
        self.traditional = rope.interleaved

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self.mscale != 1:
            x = x.at[..., : self.dims].multiply(self.mscale)
        options: dict[str, Any] = {"base": None, "scale": 1.0, "freqs": self._freqs}
        return mx.fast.rope(x, self.dims, traditional=self.traditional, offset=offset, **options)


class LongRotary(nn.Module):
    """longrope: a sequence of more than `switch` tokens has other frequencies from its start."""

    def __init__(self, short: Rope, long: Rope, switch: int) -> None:
        super().__init__()
        self.short, self.long, self.switch = Rotary(short), Rotary(long), switch
        self.is_long = False  # set before each pass

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        return (self.long if self.is_long else self.short)(x, offset)
