"""Lossless speculative decoding on MLX. The names here are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec.api import generate, generate_batch, stream
    from specdec.conformance import check_drafter
    from specdec.costs import CostTable, tune
    from specdec.engine import (
        Chunk,
        Draft,
        DraftContext,
        Drafter,
        Gate,
        Generation,
        Round,
        Situation,
    )
    from specdec.gates import CostGate, FixedGate
    from specdec.learned import LearnedDrafter
    from specdec.target import Cache, Rows, Target, load_target
    from specdec.training import train

__all__ = [
    "Cache",
    "Chunk",
    "CostGate",
    "CostTable",
    "Draft",
    "DraftContext",
    "Drafter",
    "FixedGate",
    "Gate",
    "Generation",
    "LearnedDrafter",
    "Round",
    "Rows",
    "Situation",
    "SpecdecError",
    "Target",
    "check_drafter",
    "generate",
    "generate_batch",
    "load_target",
    "stream",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `specdec --help` need not load MLX and transformers.
    if name in __all__:
        for package in (
            "target",
            "engine",
            "costs",
            "gates",
            "api",
            "learned",
            "training",
            "conformance",
        ):
            module = importlib.import_module(f"specdec.{package}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'specdec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
