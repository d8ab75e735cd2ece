"""What no pass can beat: reading its weights, and multiplying by them. Needs a C++ compiler."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from experiments.benchmarks.common import interleaved

# (streams, prefetch distance). No one pattern is fastest on every CPU, so the best is taken.
READ_PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 1024, 2048, 4096)]
PRODUCT_PATTERNS = [(1, 8192), (2, 2048), (4, 1024)]
# The kernels whose arithmetic products.cpp has, with the compiler's flags for each.
PRODUCT_FLAGS = {
    "avx2": ["-march=x86-64-v3"],
    "avx512": ["-march=x86-64-v4", "-mavx512vnni"],
}
Timed = Callable[[], float]


class Floors:
    """Random weights of `size` bytes, shared out among the threads."""

    def __init__(self, size: int, threads: int) -> None:
        words = np.random.default_rng(0).integers(2**64, size=size // 8, dtype=np.uint64)
        self._shares = np.array_split(words, threads)
        self._pool = ThreadPoolExecutor(threads)

    def reading(self) -> Timed:
        read = _compile("bandwidth.cpp", []).read_all
        read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        return self._fastest(read, READ_PATTERNS)

    def products(self, kernels: str, counts: list[int]) -> dict[int, Timed]:
        """For each count of rows, the products with 4-bit weights."""
        multiply = _compile("products.cpp", PRODUCT_FLAGS[kernels]).multiply_all
        multiply.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 2, ctypes.c_size_t]
        return {
            rows: self._fastest(multiply, [(rows, *pattern) for pattern in PRODUCT_PATTERNS])
            for rows in counts
        }

    def _fastest(self, work: Callable[..., object], patterns: Sequence[tuple[int, ...]]) -> Timed:
        jobs = {pattern: partial(self._time, work, pattern) for pattern in patterns}
        times = interleaved(jobs, repeats=3)
        return jobs[min(times, key=times.__getitem__)]

    def _time(self, work: Callable[..., object], pattern: tuple[int, ...]) -> float:
        started = perf_counter()
        list(self._pool.map(lambda s: work(s.ctypes.data, s.nbytes, *pattern), self._shares))
        return perf_counter() - started


def _compile(name: str, flags: list[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(name), f"{folder}/floor.so"
        options = ["-std=c++20", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", *flags]
        subprocess.run(["c++", *options, source, "-o", library], check=True)
        return ctypes.CDLL(library)
