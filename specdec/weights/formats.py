"""Brings a checkpoint's matrices into the format that was asked for."""

import functools
import itertools
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from specdec.errors import SpecdecError
from specdec.kernels import Matrix

FLOATS = {"f32": mx.float32, "bf16": mx.bfloat16}
BITS = {"q8": 8, "q8a8": 8, "q4": 4}
FORMATS = ("stored", *FLOATS, *BITS)
MATRIX_MODULES = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)


class Converter:
    """Quantises with `mx.quantize`, so `q4` holds the same numbers as `mlx_lm.convert -q`."""

    def __init__(self, name: str, threads: int = 1) -> None:
        if name not in FORMATS:
            raise SpecdecError(f"Unknown weights {name!r}. Choose one of: {', '.join(FORMATS)}.")
        self.name = name
        # A CPU stream is one thread, so matrices take turns on several.
        self._streams = itertools.cycle([_stream(i) for i in range(min(threads, 8))])

    def matrices(self, module: nn.Module) -> dict[str, Matrix]:
        """Every matrix under `module`, by its path, converted and evaluated."""
        found = [(p, m) for p, m in module.named_modules() if isinstance(m, MATRIX_MODULES)]
        found.sort(key=lambda entry: -entry[1].weight.size)
        matrices = {}
        for path, leaf in found:
            with mx.stream(next(self._streams)):
                matrices[path] = self.matrix(leaf)
        mx.eval([matrix.arrays for matrix in matrices.values()])
        return matrices

    def vector(self, x: mx.array) -> mx.array:
        """A norm's gain or a bias. These are never quantised."""
        return x.astype(FLOATS.get(self.name, x.dtype))

    def matrix(self, leaf: nn.Module, advice: bool | dict[str, int] = True) -> Matrix:
        """One module's matrix, or its stack of experts, not yet evaluated.

        `advice` is what mlx-lm's `quant_predicate` says of it: not to quantise it, or how finely.
        """
        return self.convert(_read(leaf), advice)

    def convert(self, m: Matrix, advice: bool | dict[str, int] = True) -> Matrix:
        bias = None if m.bias is None else self.vector(m.bias)
        if self.name in FLOATS:
            if m.scales is not None and m.biases is not None:
                m = replace(m, scales=self.vector(m.scales), biases=self.vector(m.biases))
            return Matrix(self.vector(m.dense()), bias=bias)
        if self.name == "stored" or not advice:
            return m
        finer = isinstance(advice, dict) and advice.get("bits", 0) > 4
        bits = 8 if finer else BITS[self.name]
        coarse = self.name == "q8a8"
        if m.bits == bits and m.mode == "affine":
            return replace(m, byte_activations=coarse)
        weight = m.dense()
        group_size = next((size for size in (64, 32) if weight.shape[-1] % size == 0), None)
        if group_size is None:
            return Matrix(weight, bias=bias)
        codes, scales, biases = mx.quantize(weight, group_size, bits)
        return Matrix(codes, scales, biases, bits, group_size, bias=bias, byte_activations=coarse)


def _read(leaf: nn.Module) -> Matrix:
    if "scales" not in leaf:
        return Matrix(leaf.weight, bias=leaf.get("bias"))
    return Matrix(
        leaf.weight,
        leaf.scales,
        leaf.get("biases"),
        leaf.bits,
        leaf.group_size,
        leaf.mode,
        leaf.get("bias"),
    )


@functools.cache
def _stream(index: int) -> mx.ThreadLocalStream | mx.Device:
    return mx.new_thread_local_stream(mx.cpu) if index else mx.default_device()
