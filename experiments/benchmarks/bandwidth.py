"""The time to read a number of bytes from memory. Needs a C++ compiler."""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from experiments.benchmarks.common import interleaved

# (streams, prefetch distance). No one pattern is fastest on every CPU, so the best is taken.
PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 1024, 2048, 4096)]


class MemoryReader:
    def __init__(self, size: int, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/bandwidth.so"
            subprocess.run(["c++", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
            self._read = ctypes.CDLL(library).read_all
        self._read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        self._shares = np.array_split(np.ones(size, np.uint8), threads)
        self._pool = ThreadPoolExecutor(threads)
        times = interleaved({p: partial(self._time, p) for p in PATTERNS}, repeats=5)
        self._pattern = min(times, key=times.__getitem__)

    def __call__(self) -> float:
        return self._time(self._pattern)

    def _time(self, pattern: tuple[int, int]) -> float:
        started = perf_counter()
        list(self._pool.map(lambda s: self._read(s.ctypes.data, s.size, *pattern), self._shares))
        return perf_counter() - started
