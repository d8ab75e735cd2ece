"""Puts a vision tower on the native kernels, since stock MLX takes minutes an image on a CPU."""

import mlx.nn as nn
from mlx.utils import tree_unflatten

from specdec.kernels.native import NativeKernels
from specdec.target.generic.modules import Linear
from specdec.target.generic.programs import Programs
from specdec.weights import Converter
from specdec.weights.converter import read_matrix


def on_kernels(tower: nn.Module, kernels: NativeKernels, quantised: bool) -> nn.Module:
    """With `quantised`, its float matrices get 8 bits, whose products are faster."""
    converter = Converter("q8", kernels.threads)
    for path, module in tower.named_modules():
        if path and type(module) in (nn.Linear, nn.QuantizedLinear):
            is_rounded = quantised and type(module) is nn.Linear
            matrix = converter.matrix(module) if is_rounded else read_matrix(module)
            tower.update_modules(tree_unflatten([(path, Linear(kernels, matrix))]))
    return Programs(kernels, half_cache=quantised).rebuild(tower)
