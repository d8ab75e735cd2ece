"""The bitshift trellis code of QTIP (Tseng et al., 2024) for the MLP, and affine weights elsewhere.

Each block of 64 inputs is rotated, which makes its weights nearly Gaussian, and is then a circular
path: weight t adds `bits` bits to a 12-bit state, and a hash of the state is its value.
"""

import functools
import re

import mlx.core as mx
import numpy as np

from specdec.kernels import Matrix
from specdec.kernels.select import native_encoder
from specdec.weights.format import BLOCK, Format, Importance, as_scales

STATE_BITS = 12
SIGNS = 0x9E3779B97F4A7C15  # before the Hadamard transform, a set bit is -1; as in trellis.h
BLOCKS_AT_ONCE = 1024  # on stock MLX, where a search keeps up to 256 KB for each
IN_MLP = re.compile(r"(^|\.)(mlp|ffn|feed_forward|block_sparse_moe|shared_mlp)\.")


@functools.cache
def levels() -> np.ndarray:
    """Each state's value: the sum of the four bytes of its hash, centred on 0."""
    hashed = (34038481 * np.arange(2**STATE_BITS) + 76625530).astype(np.uint32)
    return hashed.view(np.uint8).reshape(-1, 4).sum(axis=1).astype(np.float32) - 510


@functools.cache
def signs() -> np.ndarray:
    return np.array([1 - 2 * (SIGNS >> i & 1) for i in range(BLOCK)], np.float32)


@functools.cache
def rotation() -> np.ndarray:
    """Orthogonal. Weights and activations are both multiplied by it, from the right."""
    from scipy.linalg import hadamard  # it is slow to import

    return (signs()[:, None] * hadamard(BLOCK) / BLOCK**0.5).astype(np.float32)


def read_states(m: Matrix) -> mx.array:
    """(circles, weights of a circle): each weight's state. A circle is read backwards."""
    count, places = m.circle * m.bits // 32, m.bits * np.arange(m.circle)[::-1]
    words, shifts = m.weight.reshape(-1, count), mx.array(places % 32, mx.uint32)
    low, high = (words[:, mx.array((places // 32 + i) % count)] for i in (0, 1))
    return (low >> shifts | high << 1 << (31 - shifts)) & (2**STATE_BITS - 1)


class TrellisMatrix(Matrix):
    def rotate(self, x: mx.array) -> mx.array:
        blocks = x.reshape(-1, BLOCK) * mx.array(signs())
        return mx.hadamard_transform(blocks).reshape(x.shape)

    def for_stock(self) -> Matrix:
        return Matrix(self.dense(), bias=self.bias)

    def dense(self) -> mx.array:
        assert self.scales is not None
        values = mx.array(levels())[read_states(self)] @ mx.array(rotation().T)
        return (values.reshape(*self.weight.shape[:-1], -1) * self.scales).astype(self.scales.dtype)


class Trellis(Format):
    names = ("trellis4", "trellis3", "trellis2")
    pattern = "trellis([234])"
    mode, matrix, slow = "trellis", TrellisMatrix, True

    def __init__(self, name: re.Match[str]) -> None:
        super().__init__(name)
        self.bits = int(name[1])

    def instead(self, path: str, inputs: int) -> str | None:
        if IN_MLP.search(path) and inputs % BLOCK == 0:
            return None
        in_layer = any(part.isdigit() for part in path.split("."))
        return f"q{max(3, self.bits)}" if in_layer else "q4"

    def encode(self, weight: mx.array, threads: int, importance: Importance = None) -> Matrix:
        w = np.array(weight.astype(mx.float32))
        size = np.sqrt(np.square(w).mean(axis=1, keepdims=True) / np.square(levels()).mean())
        scales, divisors = as_scales(size, weight.dtype)
        blocks = mx.array((w / divisors).reshape(-1, BLOCK) @ rotation())
        if kernels := native_encoder(threads):
            words = kernels.encode(self.mode, self.bits, blocks)
        else:
            words = stock_search(blocks, self.bits)
        return TrellisMatrix(words.reshape(len(w), -1), scales, bits=self.bits, mode=self.mode)


def stock_search(blocks: mx.array, bits: int) -> mx.array:
    """What csrc/isa/codecs/trellis.h does, for a machine with no compiler."""
    nodes, found = mx.arange(2 ** (STATE_BITS - bits)), []
    for first in range(0, len(blocks), BLOCKS_AT_ONCE):
        x = blocks[first : first + BLOCKS_AT_ONCE]
        # The path must end at the node where it starts. To choose that node, first search the
        # block rolled by half, with free ends, and take the node at the seam.
        free = mx.zeros((len(x), len(nodes)))
        joint = _best_path(mx.roll(x, BLOCK // 2, axis=1), bits, free)[:, BLOCK // 2 - 1, None]
        path = np.array(_best_path(x, bits, mx.where(nodes == joint, 0.0, mx.inf), joint))
        stream = (path[:, ::-1, None] >> np.arange(bits) & 1).reshape(len(x), -1)
        found.append(np.packbits(stream.astype(np.uint8), axis=1, bitorder="little").view("<u4"))
    return mx.array(np.concatenate(found))


def _best_path(x: mx.array, bits: int, start: mx.array, end: mx.array | None = None) -> mx.array:
    """Viterbi's search: the node after each weight. State s leads from s >> bits to s % nodes."""
    values, costs = mx.array(levels()), [start]
    count, nodes = start.shape
    for t in range(BLOCK):
        errors = mx.square(x[:, t, None] - values).reshape(count, nodes, -1) + costs[-1][..., None]
        costs.append(errors.reshape(count, -1, nodes).min(axis=1))
        mx.async_eval(costs[-1])
    path = [costs[-1].argmin(axis=1, keepdims=True).astype(mx.int32) if end is None else end]
    for t in range(BLOCK - 1, 0, -1):
        states = path[-1] + nodes * mx.arange(2**bits)
        errors = mx.square(x[:, t, None] - values[states])
        best = (mx.take_along_axis(costs[t], states >> bits, 1) + errors).argmin(1, keepdims=True)
        path.append(mx.take_along_axis(states, best, 1) >> bits)
    return mx.concatenate(path[::-1], axis=1)
