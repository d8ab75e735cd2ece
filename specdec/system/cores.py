"""Shares out this machine's cores between one user's jobs, and tells how free they are."""

import hashlib
import logging
import math
import os
import platform
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter, thread_time

from specdec.store.files import cache_folder, locking

log = logging.getLogger(__name__)

_turn = threading.local()


def usable_cpus() -> int:
    """The CPUs that this process may run on, less any that a container's quota withholds."""
    cpus = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpus, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cpus


@contextmanager
def taking_turn(threads: int | None) -> Iterator[None]:
    """Waits until no other job holds this many cores. None takes them all. It may be nested."""
    if getattr(_turn, "is_held", False):
        yield
        return
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written must not stop the job
            _claim(threads, stack)
        _turn.is_held = True
        stack.callback(setattr, _turn, "is_held", False)
        yield


def _claim(threads: int | None, stack: ExitStack) -> None:
    """Locks a file for each core that is needed, and waits if too few are free."""
    folder = cache_folder("cores") / platform.node()
    folder.mkdir(parents=True, exist_ok=True)
    # A Mac has no affinity, and its jobs share the one GPU.
    cores = sorted(os.sched_getaffinity(0))[: usable_cpus()] if sys.platform == "linux" else [0]
    locks = [folder / f"{core}.lock" for core in cores]
    needed = min(threads or len(locks), len(locks))
    if not _take_free(locks, needed, stack):
        log.info("Waiting for another job, which is using the same cores.")
        for lock in locks[:needed]:  # always in this order, so that two jobs cannot deadlock
            stack.enter_context(locking(lock, waits=True))


def _take_free(locks: list[Path], needed: int, stack: ExitStack) -> bool:
    with ExitStack() as trial:
        for lock in locks:
            needed -= trial.enter_context(locking(lock))
            if not needed:
                stack.enter_context(trial.pop_all())
                return True
    return False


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
