"""What a weight format provides, and the packing of codes that several share."""

import re
from abc import ABC, abstractmethod
from typing import ClassVar

import mlx.core as mx
import numpy as np

from specdec.kernels import Matrix

BLOCK = 64  # the kernels of formats with no groups take inputs in whole blocks
MAX_AT_ONCE = 1 << 25  # weights, which bounds the memory that a large embedding takes

# For a calibrated format: the mean square of each of a matrix's inputs, over some text.
Importance = np.ndarray | None


class Format(ABC):
    """A file in formats/ defines one subclass, which is found there."""

    names: ClassVar[tuple[str, ...]]  # for messages
    pattern: ClassVar[str]  # a regular expression for all the names that it takes
    matrix: ClassVar[type[Matrix]] = Matrix  # what it makes, which knows how to decode itself
    mode: ClassVar[str] = ""  # the kernel's name for it, if MLX does not know it
    slow: ClassVar[bool] = False  # slow to encode, so the result is cached on disk
    bits: int
    calibrated = False  # it takes an `Importance`, and what it makes on load is cached
    channels = 1  # output channels that must be encoded together

    def __init__(self, name: re.Match[str]) -> None:
        self.name = name[0]

    def instead(self, path: str, inputs: int) -> str | None:
        """The name of another format, for a matrix that this one does not suit."""
        return None

    def keep(self, m: Matrix) -> Matrix | None:
        """The matrix, if it needs no encoding."""
        return m if (m.mode, m.bits) == (self.mode, self.bits) else None

    @abstractmethod
    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        """Encodes (outputs, inputs) floats. MLX's uncalibrated formats also take expert stacks."""


def row_slices(rows: int, inputs: int, channels: int) -> list[slice]:
    step = channels * max(1, MAX_AT_ONCE // (channels * inputs))
    return [slice(first, first + step) for first in range(0, rows, step)]


def pack_codes(codes: np.ndarray, bits: int) -> mx.array:
    """Each row as one stream of bits, the lowest first, as MLX packs its own."""
    eights = np.zeros((len(codes), codes.shape[1] // 8), "<u8")
    for i in range(8):
        eights |= codes[:, i::8].astype(np.uint64) << np.uint64(i * bits)
    stream = eights.view(np.uint8).reshape(len(codes), -1, 8)[..., :bits]
    return mx.array(np.ascontiguousarray(stream).reshape(len(codes), -1).view("<u4"))


def unpack_codes(words: mx.array, bits: int) -> mx.array:
    """The inverse of `pack_codes`, in float32."""
    ones = mx.ones((*words.shape[:-1], words.shape[-1] * 32 // bits // BLOCK))
    return mx.dequantize(words, ones, 0 * ones, BLOCK, bits)


def as_scales(scales: np.ndarray, dtype: mx.Dtype) -> tuple[mx.array, np.ndarray]:
    """The scales rounded to `dtype` for storing, and as float32 divisors, with 1 in place of 0."""
    stored = mx.array(scales).astype(dtype)
    rounded = np.array(stored.astype(mx.float32))
    return stored, np.where(rounded > 0, rounded, np.float32(1))
