"""Stand-ins for a model's matrices. They go into the loaded instance; no class is patched."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_reduce, tree_unflatten
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from specdec.checkpoints.patch import override
from specdec.kernels import Kernels, Matrix
from specdec.target.families import Builder


class Linear(nn.Module):
    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        super().__init__()
        self.projection, self.outputs = kernels.projection([matrix]), len(matrix.weight)
        self.input_dtype = kernels.dtype
        self.before: Callable[[mx.array], mx.array] | None = None  # set on the head
        if matrix.bias is not None:
            self.bias = matrix.bias

    @property
    def weight(self) -> mx.array:
        """A few models read this. It is unpacked only if it is evaluated."""
        return self.projection.lookup(mx.arange(self.outputs))

    def as_linear(self, x: mx.array) -> mx.array:
        x = self.before(x) if self.before else x
        rows = x.reshape(-1, x.shape[-1])
        y = self.projection(rows.astype(self.input_dtype) if self.input_dtype else rows)
        return y.reshape(*x.shape[:-1], -1)

    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x)


class Embedding(Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return self.projection.lookup(x.flatten().astype(mx.int32)).reshape(*x.shape, -1)


class Experts(nn.Module):
    def __init__(self, kernels: Kernels, stacked: Matrix) -> None:
        super().__init__()
        self.experts = kernels.experts(stacked)

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """x is (..., 1, inputs), and its leading axes broadcast against `indices`."""
        rows = mx.broadcast_to(x, (*indices.shape, *x.shape[-2:])).reshape(-1, x.shape[-1])
        y = self.experts(rows, indices.flatten().astype(mx.int32), sorted_indices)
        return y.reshape(*indices.shape, 1, -1)


# By exact type, since a subclass may compute something else.
STAND_INS: dict[type, Callable[[Kernels, Matrix], nn.Module]] = {
    nn.Linear: Linear,
    nn.QuantizedLinear: Linear,
    nn.Embedding: Embedding,
    nn.QuantizedEmbedding: Embedding,
    SwitchLinear: Experts,
    QuantizedSwitchLinear: Experts,
}


def swap_matrices(model: nn.Module, builder: Builder) -> int:
    """Converts the model's weights in place, and returns their size in bytes."""
    kernels, converter = builder.kernels, builder.converter
    leaves = [(path, m) for path, m in model.named_modules() if type(m) in STAND_INS]
    advise = getattr(model, "quant_predicate", None) or (lambda *_: True)
    size, total = 0, len(leaves)
    while leaves:
        path, leaf = leaves.pop()
        # mlx-lm marks the matrices that suffer most from few bits, such as routers.
        matrix = converter.matrix(leaf, advise(path, leaf))
        size += sum(array.nbytes for array in matrix.arrays)
        model.update_modules(tree_unflatten([(path, STAND_INS[type(leaf)](kernels, matrix))]))
        builder.progress(total - len(leaves), total)

    def convert(x: mx.array) -> mx.array:
        if not mx.issubdtype(x.dtype, mx.floating):
            return x
        return x.astype(kernels.dtype) if kernels.dtype else converter.vector(x)

    model.apply(convert)
    rest = model.parameters()
    mx.eval(rest)
    return size + tree_reduce(lambda total, array: total + array.nbytes, rest, 0)


def after_each_call(module: nn.Module, see: Callable[[Any, Any], None]) -> None:
    """Calls `see(first argument, result)` after each call of this one instance."""
    base: Any = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = base.__call__(self, *args, **kwargs)
        see(args[0] if args else next(iter(kwargs.values())), result)
        return result

    override(module, __call__=call)
