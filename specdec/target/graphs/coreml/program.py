"""One function of the package, in Core ML's operators. Every tensor is float16.

It takes `hidden` (1, rows, hidden), `cos` and `sin` (rows, dim), and `mask` and `onehot` (rows,
slots), and gives `hidden_out`. `mask` is added to the scores. `onehot` marks the slot that a row
writes in the states `k_cache` and `v_cache`, (layers, KV heads, slots, dim), and a row of zeros
writes nothing. No shape or index depends on an input, as the Neural Engine needs.
"""

import math
from collections.abc import Callable

import coremltools as ct
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Program, Var, types

from specdec.kernels import Matrix
from specdec.target.graphs.writer import Writer
from specdec.weights.format import unpack_codes
from specdec.weights.formats.palette import LARGEST, PaletteMatrix

OPSET = ct.target.iOS18  # the first with states, and with several functions in a package
OUTPUT = "hidden_out"


def build_program(
    body: nn.Module, matrix_of: Callable[[nn.Module], Matrix], rows: int, slots: int
) -> Program:
    attention = body.layers[0].self_attn
    dim = len(attention.q_proj.weight) // attention.n_heads
    shapes = (1, rows, body.norm.weight.size), *[(rows, dim)] * 2, *[(rows, slots)] * 2
    state = (len(body.layers), attention.n_kv_heads, slots, dim)
    specs = [mb.TensorSpec(shape, types.fp16) for shape in shapes]
    specs += [mb.StateTensorSpec(state, types.fp16) for _ in "kv"]

    @mb.program(input_specs=specs, opset_version=OPSET)
    def program(
        hidden: Var, cos: Var, sin: Var, mask: Var, onehot: Var, k_cache: Var, v_cache: Var
    ) -> Var:
        writer = CoreMLWriter(matrix_of, cos, sin, mask, onehot, (k_cache, v_cache))
        y = writer.norm(writer.layers(hidden, body.layers), body.norm)
        y.set_name(OUTPUT)
        return y

    return program


class CoreMLWriter(Writer[Var]):
    """Every tensor of rows has a batch of 1 in front."""

    def __init__(
        self,
        matrix_of: Callable[[nn.Module], Matrix],
        cos: Var,
        sin: Var,
        mask: Var,
        onehot: Var,
        states: tuple[Var, Var],
    ) -> None:
        self._matrix_of = matrix_of
        self._latest = {state: mb.read_state(input=state) for state in states}
        self._cos, self._sin, self._mask = cos, sin, mask
        self._rows, self._slots = mask.shape
        self._writes = mb.transpose(x=onehot, perm=[1, 0])  # (slots, rows)
        written = mb.reduce_sum(x=self._writes, axes=[-1], keep_dims=True)
        self._stays = mb.sub(x=np.float16(1), y=written)  # (slots, 1)

    def add(self, x: Var, y: Var) -> Var:
        return mb.add(x=x, y=y)

    def multiply(self, x: Var, y: Var) -> Var:
        return mb.mul(x=x, y=y)

    def silu(self, x: Var) -> Var:
        return mb.silu(x=x)

    def linear(self, x: Var, module: nn.Module) -> Var:
        matrix = self._matrix_of(module)
        weight = _palette(matrix) if isinstance(matrix, PaletteMatrix) else _halves(matrix.dense())
        bias = mx.zeros(len(matrix.weight)) if matrix.bias is None else matrix.bias
        return mb.linear(x=x, weight=weight, bias=_halves(bias))

    def norm(self, x: Var, module: nn.Module) -> Var:
        """A square of more than 256 would overflow, so x and the root of eps are first divided by
        the largest of them."""
        floor = np.float16(math.sqrt(module.eps))
        peak = mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True)
        peak = mb.clip(x=peak, alpha=floor, beta=np.finfo(np.float16).max)
        x, root = mb.real_div(x=x, y=peak), mb.real_div(x=floor, y=peak)
        mean = mb.reduce_mean(x=mb.mul(x=x, y=x), axes=[-1], keep_dims=True)
        factor = mb.rsqrt(x=mb.add(x=mean, y=mb.mul(x=root, y=root)), epsilon=np.float16(0))
        return mb.mul(x=mb.mul(x=x, y=factor), y=_halves(module.weight))

    def split_heads(self, x: Var, count: int, dim: int) -> Var:
        return mb.reshape(x=x, shape=[1, self._rows, count, dim])

    def join_heads(self, x: Var, width: int) -> Var:
        return mb.reshape(x=x, shape=[1, self._rows, width])

    def swap_heads_and_rows(self, x: Var) -> Var:
        return mb.transpose(x=x, perm=[0, 2, 1, 3])

    def rotate(self, x: Var) -> Var:
        first, second = mb.split(x=x, num_splits=2, axis=-1)
        turned = mb.concat(values=[mb.mul(x=second, y=np.float16(-1)), first], axis=-1)
        return mb.add(x=mb.mul(x=x, y=self._cos), y=mb.mul(x=turned, y=self._sin))

    def attend(self, queries: Var, keys: Var, values: Var, scale: float, layer: int) -> Var:
        """The queries that share a KV head go as further rows, so no key is repeated."""
        k_cache, v_cache = self._latest
        keys, values = self._store(k_cache, keys, layer), self._store(v_cache, values, layer)
        (_, heads, rows, dim), kv_heads = queries.shape, keys.shape[1]
        queries = mb.mul(x=queries, y=np.float16(scale))
        queries = mb.reshape(x=queries, shape=[1, kv_heads, -1, dim])
        scores = mb.matmul(x=queries, y=keys, transpose_y=True)
        scores = mb.add(x=mb.reshape(x=scores, shape=[1, heads, rows, -1]), y=self._mask)
        weights = mb.reshape(x=mb.softmax(x=scores, axis=-1), shape=[1, kv_heads, -1, self._slots])
        return mb.reshape(x=mb.matmul(x=weights, y=values), shape=[1, heads, rows, dim])

    def _store(self, state: Var, new: Var, layer: int) -> Var:
        """Writes the rows to their slots. Returns the layer's (1, KV heads, slots, dim), read back
        from the state, which is the form that coremltools gives a PyTorch cache."""
        whole = self._latest[state]
        part = {"begin": [layer, 0, 0, 0], "end": [layer + 1, *whole.shape[1:]]}
        kept = mb.mul(x=mb.slice_by_index(x=whole, **part), y=self._stays)
        held = mb.add(x=kept, y=mb.matmul(x=self._writes, y=new))
        whole = mb.slice_update(x=whole, update=held, **part)
        self._latest[state] = mb.coreml_update_state(state=state, value=whole)
        return mb.slice_by_index(x=self._latest[state], **part)


def _palette(matrix: PaletteMatrix) -> Var:
    """Our own codes, tables and scales. The tables are brought to ±1, which is exact, since scales
    for whole numbers could be too small for float16."""
    assert matrix.table is not None and matrix.scales is not None
    channels, size = len(matrix.weight), matrix.group_size
    # Core ML's groups are all of one size, so a ragged last one makes them smaller.
    tables = np.array(matrix.table)[np.arange(0, channels, math.gcd(channels, size)) // size]
    code = types.nptype_from_builtin(types.string_to_builtin(f"uint{matrix.bits}"))
    entries = mb.constexpr_lut_to_dense(
        indices=np.array(unpack_codes(matrix.weight, matrix.bits)).astype(code),
        lut=(tables[:, None, :, None] / (LARGEST + 1)).astype(np.float16),
    )
    scales = _halves(matrix.scales.astype(mx.float32) * (LARGEST + 1))
    return mb.constexpr_blockwise_shift_scale(data=entries, scale=scales)


def _halves(x: mx.array) -> np.ndarray:
    return np.array(x.astype(mx.float16))
