"""8 bits with one scale for each output channel, as Core ML exports have."""

import mlx.core as mx

from specdec.kernels import Matrix
from specdec.weights.format import BLOCK, Format, Importance


class Int8Matrix(Matrix):
    """weight = scale * (code - 128)"""

    def for_stock(self) -> Matrix:
        """The same numbers as MLX's affine 8 bits, with the scale repeated for each group."""
        assert self.scales is not None
        scales = mx.repeat(self.scales, 4 * self.weight.shape[-1] // BLOCK, axis=-1)
        return Matrix(self.weight, scales, -128 * scales, 8, BLOCK, bias=self.bias)

    def dense(self) -> mx.array:
        assert self.scales is not None
        return (self.weight.view(mx.uint8).astype(self.scales.dtype) - 128) * self.scales


class Int8(Format):
    names = ("int8",)
    pattern = mode = "int8"
    matrix = Int8Matrix
    bits = 8

    def instead(self, path: str, inputs: int) -> str | None:
        return "q8" if inputs % BLOCK else None

    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        exact = weight.astype(mx.float32)
        scales = (mx.abs(exact).max(axis=-1, keepdims=True) / 127).astype(weight.dtype)
        steps = mx.round(exact / mx.where(scales > 0, scales, 1).astype(mx.float32))
        codes = (mx.clip(steps, -127, 127) + 128).astype(mx.uint8)
        return Int8Matrix(codes.view(mx.uint32), scales, bits=8, mode=self.mode)
