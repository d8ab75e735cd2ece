"""MLX's own layout: a scale and a bias for each group of inputs."""

import re
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from specdec.kernels import Matrix
from specdec.kernels.select import native_encoder
from specdec.weights.format import Format, Importance, pack_codes

STRETCHES = np.linspace(-0.9, 0.9, 19)  # levels by which a group's range is tried wider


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

    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        size = next((size for size in (64, 32) if weight.shape[-1] % size == 0), None)
        if size is None:
            return Matrix(weight)
        kernels = native_encoder(threads) if mx.default_device() == mx.cpu else None
        quantize = kernels.quantize if kernels else mx.quantize
        if importance is not None:
            quantize = partial(_search, importance)
        codes, scales, biases = quantize(weight, size, self.bits)
        return Matrix(
            codes, scales, biases, self.bits, size, byte_activations=self._byte_activations
        )


def _search(importance: np.ndarray, weight: mx.array, size: int, bits: int) -> list[mx.array]:
    """For each group, tries several roundings, fits a line to each by weighted least squares, and
    keeps the best, as llama.cpp does with an importance matrix."""
    w = np.array(weight.astype(mx.float32), float).reshape(-1, weight.shape[-1] // size, size)
    u = importance.reshape(-1, size) + 1e-30
    u, top = u / u.sum(axis=-1, keepdims=True), 2**bits - 1

    def mean(x: np.ndarray) -> np.ndarray:
        return (u * x).sum(axis=-1, keepdims=True)

    low = w.min(axis=-1, keepdims=True)
    shares = (w - low) / (w.max(axis=-1, keepdims=True) - low + 1e-30)
    least, best = np.full_like(low, np.inf), [np.zeros_like(w), 0 * low, low]
    for stretch in STRETCHES:
        codes = np.rint((top + stretch) * shares).clip(0, top)
        centred = codes - mean(codes)
        scale = mean(centred * w) / (mean(centred**2) + 1e-30)
        bias = mean(w - scale * codes)
        better = (error := mean((scale * codes + bias - w) ** 2)) < least
        best = [np.where(better, *pair) for pair in zip((codes, scale, bias), best, strict=True)]
        least = np.minimum(error, least)
    parts = [pack_codes(best[0].reshape(len(w), -1), bits)]
    parts += [mx.array(part.astype(np.float32)).astype(weight.dtype) for part in best[1:]]
    return [part.reshape(*weight.shape[:-1], -1) for part in parts]
