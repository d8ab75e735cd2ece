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

SIMD, PRODUCT_THREADS, MOST_THREADS = 32, 128, 256  # some chips refuse larger groups
TILE_ROWS = 8
FEW_ROWS = 32  # past this, as in a prompt, stock attention is the faster


@functools.cache
def _kernel(name: str, *inputs: str) -> Any:
    header = _source("codes") if "codes" in inputs else ""
    return mx.fast.metal_kernel(f"specdec_{name}", list(inputs), ["out"], _source(name), header)


def _source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.metal").read_text(encoding="utf-8")


class CodedLinear(StockLinear):
    def product(self, x: mx.array) -> mx.array:
        m = self.matrix
        table = m.scales if m.table is None else m.table  # a trellis leaves it unread
        codes = {"TRELLIS": m.table is None, "CHANNELS": m.group_size or 1}
        channels = PRODUCT_THREADS // SIMD
        return self._launch("coded_product", x, PRODUCT_THREADS, channels, codes, table=table)

    def _launch(
        self, name: str, x: mx.array, threads: int, channels: int, own: dict[str, int], **more: Any
    ) -> mx.array:
        """Each group of `threads` takes so many `channels`, and a tile of rows."""
        m, rows, outputs = self.matrix, len(x), len(self.matrix.weight)
        tile = min(rows, TILE_ROWS)
        sizes = {"ROWS": tile, "INPUTS": m.inputs, "OUTPUTS": outputs, "BITS": m.bits}
        inputs = {"x": m.rotate(x), "codes": m.weight, "scales": m.scales, **more}
        inputs |= {"rows": mx.array(rows), "unit": mx.array(m.unit, mx.float32)}
        (y,) = _kernel(name, *inputs)(
            inputs=list(inputs.values()),
            template=[("T", x.dtype), *sizes.items(), ("CIRCLE", m.circle), *own.items()],
            grid=(-(-outputs // channels) * threads, -(-rows // tile), 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[(rows, outputs)],
            output_dtypes=[x.dtype],
        )
        return y


class TransposedLinear(CodedLinear):
    def product(self, x: mx.array) -> mx.array:
        groups = {"GROUPS": MOST_THREADS // SIMD}
        return self._launch("transposed_product", x, MOST_THREADS, SIMD, groups)


LINEARS = dict.fromkeys(("palette", "trellis", "bun"), CodedLinear)
LINEARS["bun_transposed"] = TransposedLinear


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
            grid=(MOST_THREADS, spec.heads, span.rows),
            threadgroup=(MOST_THREADS, 1, 1),
            output_shapes=[queries.shape],
            output_dtypes=[queries.dtype],
        )
        return out


class MetalKernels(StockKernels):
    name = "metal"
    padding = Padding(is_on=False)

    def expands(self, mode: str, of_experts: bool) -> bool:
        return super().expands(mode, of_experts) and (of_experts or mode not in LINEARS)

    def _linear(self, matrix: Matrix) -> StockLinear:
        return LINEARS.get(matrix.mode, super()._linear)(matrix)

    def attention(self, spec: AttentionSpec) -> Attention:
        if spec.cache_bits or spec.bidirectional:
            return super().attention(spec)
        return cast(Attention, TreeAttention(spec, self.padding))


class ExactMetalKernels(MetalKernels, ExactKernels):
    """Our own kernels need no padding, and make trees exact too."""

    name = "metal+exact"
    takes_trees = True
