"""The processes that `mlx.launch` started, or this one alone."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from specdec.errors import SpecdecError


class Group:
    """The first process leads: it alone holds the folders' locks and writes the results."""

    def __init__(self) -> None:
        self._world = mx.distributed.init()
        self.rank, self.size = self._world.rank(), self._world.size()
        self.leads = self.rank == 0

    def total(self, value: float = 0.0) -> float:
        """The sum of `value` over the processes. It is also a barrier."""
        if self.size == 1:
            return value
        return float(mx.distributed.all_sum(mx.array(float(value)), group=self._world))

    def from_leader(self, flag: bool = True) -> bool:
        """The leader's `flag`, on every process. It is also a barrier."""
        return bool(self.total(self.leads and flag))

    def mean(self, arrays: list[mx.array], weight: float) -> list[mx.array]:
        """Averages each array over the processes, weighted by their `weight`."""
        if self.size == 1:
            return arrays
        mx.eval(arrays)  # or a process would do its work only once the others had asked for it
        scale = weight * self.size / self.total(weight)
        return nn.average_gradients([x * scale for x in arrays], self._world)

    def share(self, sizes: Sequence[int]) -> slice:
        """This process's slice of the items. All the slices have about the same total size."""
        middles = (np.cumsum(sizes) - np.divide(sizes, 2)) / sum(sizes)
        first, end = np.searchsorted(middles * self.size, [self.rank, self.rank + 1]).tolist()
        return slice(first, end)


def check_shared(file: Path) -> None:
    """Refuses to go on if this process cannot see a file that the leader has written."""
    if not file.exists():
        raise SpecdecError(
            f"This process cannot see {file}. Give all the same output_dir, on a disk they share."
        )
