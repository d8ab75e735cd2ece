"""What a module that is no program calls in place of MLX's and mlx-lm's slowest functions.

Each has the arguments of the function that it replaces. `NativeKernels.lower` then puts the
arithmetic and the products on our kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import gated_delta, ssm

from specdec.kernels.native import NativeKernels


def substitutes(kernels: NativeKernels) -> dict[Any, Callable[..., Any]]:
    return {
        ssm.ssm_attn: partial(state_space, kernels),
        gated_delta.gated_delta_ops: partial(delta_rule, kernels),
        **{real: partial(convolve, kernels, real) for real in (mx.conv1d, mx.conv2d, mx.conv3d)},
    }


def state_space(
    kernels: NativeKernels,
    x: mx.array,
    A_log: mx.array,
    B: mx.array,
    C: mx.array,
    D: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: mx.array | None,
    time_step_limit: tuple[float, float],
    mask: None = None,
    lengths: None = None,
) -> tuple[mx.array, mx.array]:
    """Mamba-2, a token at a time. mlx-lm's sums by chunks, so a row depends on its chunk."""
    assert mask is None and lengths is None, "only a batch has padding"
    steps = mx.clip(mx.logaddexp(dt + dt_bias, 0), *time_step_limit)[..., None]
    decays = mx.exp(-mx.exp(A_log)[:, None] * steps)
    state = mx.zeros((1, *x.shape[2:], B.shape[-1])) if state is None else state
    y, state = kernels.scan(C, B, steps * x, decays, state)
    return y + x * D[:, None], state


def delta_rule(
    kernels: NativeKernels,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    mask: None = None,
) -> tuple[mx.array, mx.array]:
    assert mask is None, "only a batch has padding"
    return kernels.scan(q, k, v, g.reshape(*beta.shape, -1), state, beta)


def convolve(
    kernels: NativeKernels,
    real: Callable[..., mx.array],
    x: mx.array,
    weight: mx.array,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> mx.array:
    """x is (batch, *sizes, channels), and `weight` is (outputs, *taps, channels of a group)."""
    batch, *sizes, channels = x.shape
    outputs, *taps, _ = weight.shape
    is_simple = (batch, len(taps), stride, padding, dilation) == (1, 1, 1, 0, 1)
    if is_simple and groups == channels == outputs:  # as before a recurrence
        return kernels.depthwise(x, weight)
    counts, rests = np.divmod(sizes, taps)
    is_tiling = np.all(np.equal(stride, taps)) and np.all(np.equal(dilation, 1))
    if groups > 1 or not is_tiling or np.any(padding) or rests.any():
        return real(x, weight, stride, padding, dilation, groups)
    # An image's patches, as the rows of a product.
    x = x.reshape(batch, *np.stack([counts, taps], axis=1).ravel().tolist(), channels)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), -1)
    return x.reshape(batch, *counts.tolist(), -1) @ weight.reshape(outputs, -1).T
