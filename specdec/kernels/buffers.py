"""Keeps MLX's cache of freed buffers from growing with the text."""

import mlx.core as mx

from specdec.kernels.interface import Kernels


def release_buffers(kernels: Kernels) -> None:
    """MLX reuses a buffer only at nearly its own size, so a stock cache that has grown leaves its
    old ones idle. On a Mac they would stay until memory is nearly full. Native caches are paged."""
    if not kernels.native:
        mx.clear_cache()
