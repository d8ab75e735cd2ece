"""Matrix products on stock MLX."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from specdec.kernels.interface import NVFP4_RANGE, Matrix

# On CUDA, MLX reads quantised weights once for each row, up to the count at which it takes tiles.
# So these counts are quicker when padded to that one.
CUDA_PADDED_ROWS = range(4, 8)


class StockLinear:
    def __init__(self, matrix: Matrix) -> None:
        if matrix.scales is not None and matrix.biases is not None:
            # CUDA refuses scales that are a view, and the other backends copy them in every call.
            scales, biases = mx.contiguous(matrix.scales), mx.contiguous(matrix.biases)
            matrix = replace(matrix, scales=scales, biases=biases)
        mx.eval(matrix.arrays)
        self.matrix = matrix
        self.nbytes = sum(array.nbytes for array in matrix.arrays)

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        y = self.product(x)
        if self.matrix.bias is not None:
            y = y + self.matrix.bias
        return y if residual is None else residual + y

    def product(self, x: mx.array) -> mx.array:
        m = self.matrix
        if m.scales is None:
            return x @ m.weight.T
        if m.scales.shape[-1] == 1 and mx.cuda.is_available():
            return x @ m.dense().T  # on Hopper, MLX gets rows of a single group wrong
        rows = len(x)
        if pads := rows in CUDA_PADDED_ROWS and mx.cuda.is_available():
            x = mx.pad(x, [(0, CUDA_PADDED_ROWS.stop - rows), (0, 0)])
        y = mx.quantized_matmul(
            x, m.weight, m.scales, m.biases, group_size=m.group_size, bits=m.bits, mode=m.mode
        )
        return y[:rows] if pads else y

    def lookup(self, ids: mx.array) -> mx.array:
        # MLX checks no bounds, and a lazy id cannot raise. A bad one reads nothing, and gives NaN.
        inside = mx.clip(ids, 0, len(self.matrix.weight) - 1)
        return mx.where((inside == ids)[:, None], self.matrix.lookup(inside), mx.nan)


def stacked(parts: Sequence[Matrix]) -> Matrix | None:
    """The parts as one matrix, which saves launches on a GPU. None if they cannot be joined."""
    if len(parts) == 1:
        return parts[0]
    if len({(part.format, part.bias is None) for part in parts}) > 1:
        return None
    if parts[0].table is not None:  # each table belongs to a run of channels
        return None
    names = "weight", "scales", "biases", "bias"
    columns = {name: [getattr(part, name) for part in parts] for name in names}
    joined = {name: mx.concatenate(xs) for name, xs in columns.items() if xs[0] is not None}
    return replace(parts[0], **joined)  # type: ignore[arg-type]


def run_experts(m: Matrix, x: mx.array, indices: mx.array, is_sorted: bool = False) -> mx.array:
    if m.scales is None:
        # On a CPU, gather_mm takes only float32.
        rows = x if mx.default_device() == mx.gpu else x.astype(mx.float32)
        weight = m.weight.swapaxes(-1, -2)
        y = mx.gather_mm(rows[:, None], weight, rhs_indices=indices, sorted_indices=is_sorted)
    else:
        # Before its global scale, a product is thousands of times too large for float16.
        rows = x.astype(mx.float32) if m.global_scale is not None and x.dtype == mx.float16 else x
        y = mx.gather_qmm(
            rows[:, None],
            m.weight,
            m.scales,
            m.biases,
            rhs_indices=indices,
            group_size=m.group_size,
            bits=m.bits,
            mode=m.mode,
            sorted_indices=is_sorted,
        )
    y = y.squeeze(1)
    if m.global_scale is not None:  # applied here, since gather_qmm takes it only on a GPU
        y = y * (m.global_scale[indices][:, None] / NVFP4_RANGE)
    y = y.astype(x.dtype)
    return y if m.bias is None else y + m.bias[indices]
