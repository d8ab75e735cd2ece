"""Every coded format, decoded from its definition with Python's integers."""

import mlx.core as mx
import numpy as np
from scipy.linalg import block_diag, hadamard

CODED = ["q2", "q3", "q5", "q6", "int8", "lut4", "lut6", "trellis2", "trellis3", "trellis4"]
SIGNS = [-1 if 0x9E3779B97F4A7C15 >> i & 1 else 1 for i in range(64)]


def f64(x):
    return np.array(x.astype(mx.float32), np.float64)


def as_integer(words):
    return int.from_bytes(np.asarray(words).tobytes(), "little")


def trellis_states(words, bits):
    size = 32 * len(words) // bits
    circle = as_integer(words) * (1 + 2 ** (size * bits))  # twice round
    return [circle >> (size - 1 - t) * bits & 4095 for t in range(size)]


def trellis_block(words, bits):
    hashes = [(34038481 * s + 76625530) % 2**32 for s in trellis_states(words, bits)]
    return [sum(hashed.to_bytes(4)) - 510 for hashed in hashes]


def decode_bun(words, scales, bits, axis):
    """The (outputs, inputs) weights, in float32, of tensors as mlx-bun stores them."""
    rows = np.hstack(list(words)) if words.ndim == 3 else words
    levels = np.array([trellis_block(circle, bits) for circle in rows.reshape(-1, 8 * bits)])
    values = (levels / 147.800537109375).astype(np.float32).reshape(len(rows), -1)
    stored = scales.astype(np.float32)[:, None] * values
    return stored if axis == 1 else stored.T


def decode(m):
    rows, scales = np.array(m.weight), f64(m.scales)
    if m.mode == "trellis":
        blocks = [trellis_block(block, m.bits) for block in rows.reshape(-1, 2 * m.bits)]
        rotation = block_diag(*[np.diag(SIGNS) @ hadamard(64) / 8] * (m.inputs // 64))
        return np.reshape(blocks, (len(rows), -1)) @ rotation.T * scales
    streams = map(as_integer, rows)
    codes = np.array([[s >> i * m.bits & 2**m.bits - 1 for i in range(m.inputs)] for s in streams])
    if m.mode == "int8":
        return (codes - 128) * scales
    if m.mode == "palette":
        return np.array(m.table)[np.arange(len(rows))[:, None] // m.group_size, codes] * scales
    scales, biases = (np.repeat(x, m.group_size, axis=1) for x in (scales, f64(m.biases)))
    return codes * scales + biases
