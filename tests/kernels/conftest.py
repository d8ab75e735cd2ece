import os
from contextlib import suppress

import pytest


@pytest.fixture(scope="module", autouse=True)
def on_every_core(pytestconfig):
    """A race shows only if the kernels' threads really run at once."""
    if not hasattr(pytestconfig, "cpus"):
        yield
        return
    own = os.sched_getaffinity(0)
    move_threads(pytestconfig.cpus)
    yield
    move_threads(own)


def move_threads(cpus):
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
