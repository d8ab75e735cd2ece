"""Fuses element-wise steps into one launch."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx


def compiled_on_gpu(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """`mx.compile`, but only on a GPU. On a CPU it would need a C++ compiler at run time."""
    compiled = mx.compile(function, shapeless=True)

    @functools.wraps(function)
    def call(*arguments: Any) -> mx.array:
        return (compiled if mx.default_device() == mx.gpu else function)(*arguments)

    return call
