"""Gives cuDNN's attention the long passes of a prompt, and no others.

It is the only fused attention that CUDA has for 4 rows or more. But it builds a plan for each
count of rows and keys, which would be a new plan in every round.
"""

import os
from collections.abc import Callable

import mlx.core as mx

SWITCH = "MLX_CUDA_USE_CUDNN_SDPA"
MIN_ROWS = 256  # a pass of this many is taken to be worth a plan

mx.config.update(SWITCH, mx.config.get(SWITCH, 0))


def suits_cudnn(rows: int) -> bool:
    """A user who sets the switch has it so for every pass."""
    return rows >= MIN_ROWS and mx.cuda.is_available() and SWITCH not in os.environ


def on_cudnn(attend: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
    """MLX reads the switch as it builds an operator, and again as it queues it. So both happen
    in the block, and all that the inputs need is queued before it."""
    mx.async_eval(*inputs)
    with mx.config.scoped_update(**{SWITCH: 1}):
        out = attend(*inputs)
        mx.async_eval(out)
    return out
