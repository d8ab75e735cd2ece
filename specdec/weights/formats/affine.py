"""MLX's own layout: a scale and a bias for each group of inputs."""

import re
from dataclasses import replace

import mlx.core as mx

from specdec.kernels import Matrix
from specdec.kernels.select import native_encoder
from specdec.weights.format import Format


class Affine(Format):
    """Quantises as `mx.quantize` does, so `q4` holds the same numbers as `mlx_lm.convert -q`."""

    names = ("q8", "q8a8", "q6", "q5", "q4", "q3", "q2")
    pattern = "q([234568])|q8a8"

    def __init__(self, name: re.Match[str]) -> None:
        super().__init__(name)
        self.bits, self._byte_activations = int(name[1] or 8), not name[1]

    def keep(self, m: Matrix) -> Matrix | None:
        fits = (m.mode, m.bits) == ("affine", self.bits)
        return replace(m, byte_activations=self._byte_activations) if fits else None

    def encode(self, weight: mx.array, threads: int) -> Matrix:
        size = next((size for size in (64, 32) if weight.shape[-1] % size == 0), None)
        if size is None:
            return Matrix(weight)
        kernels = native_encoder(threads) if mx.default_device() == mx.cpu else None
        quantize = kernels.quantize if kernels else mx.quantize
        codes, scales, biases = quantize(weight, size, self.bits)
        return Matrix(
            codes, scales, biases, self.bits, size, byte_activations=self._byte_activations
        )
