"""How many cores this process may use, and how free they are."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, thread_time


def usable_cpus() -> int:
    """The CPUs that this process may run on, less any that a container's quota withholds."""
    cpus = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpus, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cpus


def cores_for(threads: int | None) -> int:
    """The thread count, or fewer if the process may not use that many CPUs."""
    return min(threads, usable_cpus()) if threads else 1


def free_share(threads: int | None, seconds: float) -> float:
    """Spins a thread for each core, and returns their share of CPU time: about 1 if idle."""
    count, data, started = cores_for(threads), bytes(1 << 18), perf_counter()

    def spin(_: int) -> float:
        before = thread_time()
        while perf_counter() - started < seconds:
            hashlib.sha256(data)  # hashing releases the GIL, so the threads run in parallel
        return thread_time() - before

    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(spin, range(count))) / (count * seconds)
