"""Targets whose decoder is an exported graph. A runtime is one file, named in RUNTIMES."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from specdec.errors import SpecdecError

RUNTIMES = {"ncnn": "specdec.target.graphs.ncnn"}


class Graph(Protocol):
    """A decoder's layers and final norm. Its state holds the keys and values of some slots."""

    def run(
        self, state: Any, x: np.ndarray, mask: np.ndarray, cos: np.ndarray, sin: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """Drops the slots that the mask has no columns for, and adds one for each row.

        Args:
            state: None at first. It may be changed in place.
            x: (rows, hidden) embeddings. The result has that shape.
            mask: (rows, kept slots + rows), which is added to the scores.
            cos, sin: (rows, pairs), for RoPE.
        """


class Runtime(Protocol):
    """What a module that RUNTIMES names must define."""

    write: Callable[[Any, Path], None]  # from mlx-lm's layers and final norm, into a folder
    load: Callable[[Path, int], Graph]  # from that folder, for so many threads


def find_runtime(name: object) -> Runtime:
    if not isinstance(name, str) or name not in RUNTIMES:
        raise SpecdecError(f"No runtime is named {name!r}. Choose: {', '.join(RUNTIMES)}.")
    module: Any = importlib.import_module(RUNTIMES[name])
    return module
