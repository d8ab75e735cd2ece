"""Tells whether other programs are taking the cores that costs are measured on.

Short bursts do no harm, since a point keeps its lower quartile. This looks for steady load. The two
thresholds are far apart, so that a host that is always a little busy is not measured each time.
"""

from statistics import median

from specdec.kernels import Kernels
from specdec.system.cores import free_share

DISTURBED, CALM = 0.7, 0.9  # shares of the cores' time
GLANCE_SECONDS, LOOK_SECONDS = 0.03, 0.3


class LoadMonitor:
    """Call it now and then during a measurement."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._shares: list[float] = []

    def __call__(self) -> None:
        self._shares.append(free_share(self._kernels.cpu_threads, GLANCE_SECONDS))

    @property
    def was_disturbed(self) -> bool:
        return median(self._shares) < DISTURBED


def is_calm(kernels: Kernels) -> bool:
    return free_share(kernels.cpu_threads, LOOK_SECONDS) >= CALM
