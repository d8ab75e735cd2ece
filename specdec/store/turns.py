"""Makes one user's jobs take turns at the cores, so that none disturbs another's timing."""

import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from specdec.store.files import cache_folder, locking
from specdec.system.cores import usable_cpus

log = logging.getLogger(__name__)

_turn = threading.local()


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
