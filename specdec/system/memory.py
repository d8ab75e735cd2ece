"""How much memory there is, and when what was freed goes back to the system."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
DEFAULT_TRIM_THRESHOLD, DEFAULT_MMAP_MAX = 128 << 10, 65536


def memory_size() -> int:
    """Bytes that the device can keep resident."""
    info: Any = mx.device_info()
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        host = min(host, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return info.get("max_recommended_working_set_size") or info.get("total_memory") or host


def release_memory() -> None:
    """MLX keeps freed buffers for reuse. So does glibc, if they lie between ones in use."""
    mx.clear_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keeps a training step on a CPU from paying the kernel for fresh pages.

    Every batch has its own row count, so MLX's cache of buffers, which goes by size, would only
    grow. malloc can reuse any free stretch, once told not to hand large ones back.
    """
    if mx.default_device() != mx.cpu or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, limit = ctypes.CDLL(None), mx.set_cache_limit(0)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, DEFAULT_MMAP_MAX)
        libc.mallopt(M_TRIM_THRESHOLD, DEFAULT_TRIM_THRESHOLD)
        libc.malloc_trim(0)
        mx.set_cache_limit(limit)
