"""Unquantised weights."""

import re

import mlx.core as mx

from specdec.kernels import Matrix
from specdec.weights.format import Format, Importance


class Floats(Format):
    names = ("f32", "bf16")
    pattern = "f32|bf16"

    def __init__(self, name: re.Match[str]) -> None:
        super().__init__(name)
        self.dtype = mx.float32 if self.name == "f32" else mx.bfloat16
        self.bits = 8 * self.dtype.size

    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        return Matrix(weight.astype(self.dtype))
