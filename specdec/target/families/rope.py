"""Reads the frequencies out of mlx-lm's RoPE modules, so that its scaling rules apply."""

import mlx.nn as nn
import numpy as np

from specdec.kernels import Rope


def read_rope(module: nn.Module) -> Rope:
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
