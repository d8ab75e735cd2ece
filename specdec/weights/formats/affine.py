"""MLX's own layout: a scale and a bias for each group of inputs."""

import re
from dataclasses import replace

import mlx.core as mx

from specdec.kernels import Matrix
from specdec.kernels.select import native_encoder
from specdec.weights.format import Format, Importance
from specdec.weights.search import search_affine


class Affine(Format):
    """`q4` holds the same numbers as `mlx_lm.convert -q`. `q4-calibrated` searches for better."""

    names = ("q8", "q8a8", "q6", "q5", "q4", "q3", "q2", "q4-calibrated (or another width)")
    pattern = "q([234568])(-calibrated)?|q8a8"

    def __init__(self, name: re.Match[str]) -> None:
        super().__init__(name)
        self.bits, self._byte_activations = int(name[1] or 8), not name[1]
        self.calibrated = bool(name[2])

    def keep(self, m: Matrix) -> Matrix | None:
        fits = (m.mode, m.bits) == ("affine", self.bits)
        return replace(m, byte_activations=self._byte_activations) if fits else None

    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        size = next((size for size in (64, 32) if weight.shape[-1] % size == 0), None)
        if size is None:
            return Matrix(weight)
        if importance is not None:
            codes, scales, biases = search_affine(weight, importance, size, self.bits, threads)
        else:
            kernels = native_encoder(threads) if mx.default_device() == mx.cpu else None
            quantize = kernels.quantize if kernels else mx.quantize
            codes, scales, biases = quantize(weight, size, self.bits)
        return Matrix(
            codes, scales, biases, self.bits, size, byte_activations=self._byte_activations
        )
