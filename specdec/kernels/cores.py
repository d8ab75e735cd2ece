"""Shares out this machine's cores between one user's jobs, and tells how free they are."""

import hashlib
import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter, thread_time

from specdec.files import cache_folder, locking
from specdec.kernels.interface import Kernels
from specdec.kernels.select import usable_cpus

log = logging.getLogger(__name__)

_turn = threading.local()


@contextmanager
def taking_turn(kernels: Kernels) -> Iterator[None]:
    """Waits until no other job holds the cores that these kernels need. It may be nested.

    Take it after the lock of the job's folder, so that a refusal never waits.
    """
    if getattr(_turn, "is_held", False):
        yield
        return
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written must not stop the job
            _claim(kernels, stack)
        _turn.is_held = True
        stack.callback(setattr, _turn, "is_held", False)
        yield


def _claim(kernels: Kernels, stack: ExitStack) -> None:
    """Locks a file for each core that the kernels need, and waits if too few are free."""
    folder = cache_folder("cores") / platform.node()
    folder.mkdir(parents=True, exist_ok=True)
    # A Mac has no affinity, and its jobs share the one GPU.
    cores = sorted(os.sched_getaffinity(0))[: usable_cpus()] if sys.platform == "linux" else [0]
    locks = [folder / f"{core}.lock" for core in cores]
    needed = min(kernels.threads, len(locks)) if kernels.native else len(locks)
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


def cores_for(kernels: Kernels) -> int:
    """The kernels' thread count, or fewer if the process may not use that many CPUs."""
    return min(kernels.threads, usable_cpus()) if kernels.native else 1


def free_share(kernels: Kernels, seconds: float) -> float:
    """Spins a thread for each core, and returns their share of CPU time: about 1 if idle."""
    count, data, started = cores_for(kernels), bytes(1 << 18), perf_counter()

    def spin(_: int) -> float:
        before = thread_time()
        while perf_counter() - started < seconds:
            hashlib.sha256(data)  # hashing releases the GIL, so the threads run in parallel
        return thread_time() - before

    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(spin, range(count))) / (count * seconds)
