"""Stock MLX, with our own Metal for palette and trellis products and for attention."""

import functools
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from specdec.kernels.interface import Attention, AttentionSpec, Matrix
from specdec.kernels.stock.attention import StockAttention, StockCache
from specdec.kernels.stock.exact import ExactKernels, Padding
from specdec.kernels.stock.kernels import StockKernels
from specdec.kernels.stock.layout import StockSpan
from specdec.kernels.stock.linear import StockLinear

CODED_MODES = ("palette", "trellis")
SIMD, PRODUCT_THREADS, ATTENTION_THREADS = 32, 128, 256  # some chips refuse larger groups
TILE_ROWS = 8
FEW_ROWS = 32  # past this, as in a prompt, stock attention is the faster


@functools.cache
def _kernel(name: str, *inputs: str) -> Any:
    source = Path(__file__).with_name(f"{name}.metal").read_text(encoding="utf-8")
    return mx.fast.metal_kernel(f"specdec_{name}", list(inputs), ["out"], source)


class CodedLinear(StockLinear):
    def product(self, x: mx.array) -> mx.array:
        m, rows, outputs = self.matrix, len(x), len(self.matrix.weight)
        tile, channels = min(rows, TILE_ROWS), PRODUCT_THREADS // SIMD
        sizes = {"ROWS": tile, "INPUTS": m.inputs, "OUTPUTS": outputs, "BITS": m.bits}
        codes = {"TRELLIS": m.table is None, "CHANNELS": m.group_size or 1}
        table = m.scales if m.table is None else m.table  # a trellis leaves it unread
        (y,) = _kernel("coded_product", "x", "codes", "scales", "table", "rows")(
            inputs=[m.rotate(x), m.weight, m.scales, table, mx.array(rows)],
            template=[("T", x.dtype), *sizes.items(), *codes.items()],
            grid=(-(-outputs // channels) * PRODUCT_THREADS, -(-rows // tile), 1),
            threadgroup=(PRODUCT_THREADS, 1, 1),
            output_shapes=[(rows, outputs)],
            output_dtypes=[x.dtype],
        )
        return y


class TreeAttention(StockAttention):
    def __init__(self, spec: AttentionSpec, padding: Padding) -> None:
        """With `padding` on, a prompt's rows go through our kernel too."""
        super().__init__(spec)
        self._every_pass = padding

    def _read(self, queries: mx.array, span: StockSpan, cache: StockCache) -> mx.array:
        if span.rows > FEW_ROWS and not self._every_pass.is_on:
            return super()._read(queries, span, cache)
        spec = self._spec
        keys, values = cache.state
        paths, depths = span.paths
        sizes = mx.array([span.committed, cache.start, keys.shape[2], *paths.shape], mx.int32)
        sharing = spec.heads // spec.kv_heads
        heads = {"DIM": spec.head_dim, "SHARING": sharing, "WINDOW": spec.window}
        names = "queries", "keys", "values", "paths", "depths", "sizes", "scale"
        # The whole cache goes in, since MLX would copy a slice of it.
        (out,) = _kernel("tree_attention", *names)(
            inputs=[queries, keys, values, paths, depths, sizes, mx.array(spec.scale, mx.float32)],
            template=[("T", queries.dtype), *heads.items()],
            grid=(ATTENTION_THREADS, spec.heads, span.rows),
            threadgroup=(ATTENTION_THREADS, 1, 1),
            output_shapes=[queries.shape],
            output_dtypes=[queries.dtype],
        )
        return out


class MetalKernels(StockKernels):
    name = "metal"
    padding = Padding(is_on=False)

    def expands(self, mode: str, of_experts: bool) -> bool:
        return super().expands(mode, of_experts) and (of_experts or mode not in CODED_MODES)

    def _linear(self, matrix: Matrix) -> StockLinear:
        return CodedLinear(matrix) if matrix.mode in CODED_MODES else super()._linear(matrix)

    def attention(self, spec: AttentionSpec) -> Attention:
        if spec.cache_bits or spec.bidirectional:
            return super().attention(spec)
        return cast(Attention, TreeAttention(spec, self.padding))


class ExactMetalKernels(MetalKernels, ExactKernels):
    """Our own kernels need no padding, and make trees exact too."""

    name = "metal+exact"
    takes_trees = True
