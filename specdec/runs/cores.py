"""Notices when timed jobs compete for this machine, whether they come from one sweep or not."""

import json
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from specdec.files import cache_folder, locking
from specdec.kernels import Kernels
from specdec.kernels.select import usable_cpus

log = logging.getLogger(__name__)


@contextmanager
def timed_job(kernels: Kernels) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether another job is using this one's cores. It warns once."""
    own = cache_folder("timed") / platform.node() / f"{os.getpid()}.json"
    # On stock MLX, all jobs share the one GPU.
    cores = set(os.sched_getaffinity(0)) if kernels.native else {-1}
    room, warned = usable_cpus() if kernels.native else 1, False

    def is_shared() -> bool:
        nonlocal warned
        others = sum(_threads_on(cores, file) for file in own.parent.glob("*.json") if file != own)
        shared = others > 0 and others + kernels.threads > room
        if shared and not warned:
            log.warning(
                "Another timed job shares this one's cores, which spoils both sets of times. "
                "Run them one at a time, or on separate cores."
            )
            warned = True
        return shared

    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written must not stop the job
            own.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locking(own.with_suffix(".lock")))
            stack.callback(_forget, own)
            own.write_text(json.dumps({"cores": sorted(cores), "threads": kernels.threads}))
        yield is_shared


def _threads_on(cores: set[int], file: Path) -> int:
    with suppress(OSError, ValueError), locking(file.with_suffix(".lock")) as has_died:
        if has_died:
            _forget(file)
        elif not cores.isdisjoint((job := json.loads(file.read_bytes()))["cores"]):
            return int(job["threads"])
    return 0


def _forget(file: Path) -> None:
    file.unlink(missing_ok=True)
    file.with_suffix(".lock").unlink(missing_ok=True)
