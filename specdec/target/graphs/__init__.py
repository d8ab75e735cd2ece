"""Targets whose decoder is an exported graph. A runtime is one module, named in RUNTIMES."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from specdec.errors import SpecdecError, first_line

RUNTIMES = {"ncnn": "specdec.target.graphs.ncnn", "coreml": "specdec.target.graphs.coreml"}

Settings = dict[str, Any]  # what an export records of how it was made


class Asked(NamedTuple):
    """What an export is asked for. A runtime heeds as much as it can express."""

    weights: str = "stored"
    rows: tuple[int, ...] = ()
    context: int | None = None


class Inputs(NamedTuple):
    """A pass's rows."""

    x: np.ndarray  # (rows, hidden) embeddings
    slots: list[int]  # where each row's keys and values go
    sees: np.ndarray  # (rows, slots up to the last in use) booleans
    cos: np.ndarray  # (rows, pairs), for RoPE
    sin: np.ndarray


class Graph(Protocol):
    """A decoder's layers and final norm. Its state holds the keys and values of some slots."""

    name: str  # what runs it
    is_timed: bool  # whether its speed means anything
    # A state has this many slots, and any can be written. With None it grows: a pass's slots
    # are then consecutive, and all from the first of them on are dropped.
    capacity: int | None

    def run(self, state: Any, inputs: Inputs) -> tuple[Any, np.ndarray]:
        """The new state, and (rows, hidden). `state` is None at first, and may change in place."""

    def reference(self) -> "Graph | None":
        """The same files on an evaluator, if there is one and it is not what runs them now."""


class Runtime(Protocol):
    """What a module that RUNTIMES names must define."""

    DTYPE: mx.Dtype  # of its keys and values, and of the embedding and the head beside it
    settle: Callable[[Asked, nn.Module, int], Settings]  # for mlx-lm's model and its context length
    # From that model into a folder. It returns how the weights were written, in words.
    write: Callable[[nn.Module, Path, Settings], str]
    load: Callable[[Path, Settings, int], Graph]  # from that folder, for so many threads


def find_runtime(name: object) -> Runtime:
    if not isinstance(name, str) or name not in RUNTIMES:
        raise SpecdecError(f"No runtime is named {name!r}. Choose: {', '.join(RUNTIMES)}.")
    return import_extra(RUNTIMES[name], name)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SpecdecError(
            f'This needs {extra} ({first_line(error)}). In the checkout: pip install ".[{extra}]"'
        ) from error
