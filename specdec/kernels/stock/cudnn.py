"""Keeps short passes away from cuDNN's attention, which MLX takes on CUDA from 2 rows on.

cuDNN builds a plan for each count of rows and keys, so every round would wait for a new one.
MLX 0.32.5 ignores its own switch for it, MLX_CUDA_USE_CUDNN_SDPA.
"""

import os

import mlx.core as mx

MIN_ROWS = 256  # a pass of this many is taken to be worth a plan
THRASHING_CHECK = "MLX_ENABLE_CACHE_THRASHING_CHECK"

# With this check on, MLX raises an error once prompts of many lengths have each had their plan.
# `mx.config.get` cannot say whether the user set it, since it keeps the default of its first call.
if THRASHING_CHECK not in os.environ:
    mx.config.update(THRASHING_CHECK, 0)


def avoids_cudnn(rows: int) -> bool:
    return 1 < rows < MIN_ROWS and mx.cuda.is_available()


def unfused_attention(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | str | None
) -> mx.array:
    """`mx.fast.scaled_dot_product_attention` for one sequence, in plain operators."""
    _, heads, rows, dim = queries.shape
    _, kv_heads, slots, _ = keys.shape
    # The heads that share a KV head are the rows of one product, so no key is repeated.
    grouped = (queries * scale).reshape(1, kv_heads, -1, dim)
    scores = (grouped @ keys.swapaxes(2, 3)).reshape(1, heads, rows, slots)
    if isinstance(mask, str):
        mask = mx.arange(slots - rows, slots)[:, None] >= mx.arange(slots)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    weights = mx.softmax(scores, axis=-1, precise=True)
    return (weights.reshape(1, kv_heads, -1, slots) @ values).reshape(1, heads, rows, -1)
