"""Notices when timed jobs compete for this machine, whether they come from one sweep or not."""

import json
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from specdec.files import cache_folder, claiming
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
            own.write_text(json.dumps({"cores": sorted(cores), "threads": kernels.threads}))
            stack.callback(own.unlink, missing_ok=True)
            stack.enter_context(claiming(own))
        yield is_shared


def _threads_on(cores: set[int], file: Path) -> int:
    with suppress(OSError, ValueError), claiming(file) as has_died:
        job = json.loads(file.read_bytes())
        return 0 if has_died or cores.isdisjoint(job["cores"]) else int(job["threads"])
    return 0
