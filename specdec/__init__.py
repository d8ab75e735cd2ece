"""Lossless speculative decoding on MLX. The names here are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec.analysis import load_runs
    from specdec.api import generate, generate_batch, stream
    from specdec.conformance import check_drafter
    from specdec.costs import CostTable, tune
    from specdec.costs.closed_form import expected_speedup
    from specdec.engine import Chunk, Engine, Generation, Request, Round
    from specdec.gates import (
        BanditGate,
        CostGate,
        FixedGate,
        HeuristicGate,
        ReferenceGate,
        ThresholdGate,
        check_gate,
    )
    from specdec.grammar import Grammar
    from specdec.learned import LearnedDrafter, Loss
    from specdec.load import load_target
    from specdec.sampling import AcceptRule, Sampling
    from specdec.speculation import (
        Constraint,
        Draft,
        DraftContext,
        DraftCursor,
        Drafter,
        Gate,
        Situation,
        Verification,
    )
    from specdec.target import Cache, PrefixCache, Rows, Target
    from specdec.traces import load_trace, replay
    from specdec.training import train

__all__ = [
    "AcceptRule",
    "BanditGate",
    "Cache",
    "Chunk",
    "Constraint",
    "CostGate",
    "CostTable",
    "Draft",
    "DraftContext",
    "DraftCursor",
    "Drafter",
    "Engine",
    "FixedGate",
    "Gate",
    "Generation",
    "Grammar",
    "HeuristicGate",
    "LearnedDrafter",
    "Loss",
    "PrefixCache",
    "ReferenceGate",
    "Request",
    "Round",
    "Rows",
    "Sampling",
    "Situation",
    "SpecdecError",
    "Target",
    "ThresholdGate",
    "Verification",
    "check_drafter",
    "check_gate",
    "expected_speedup",
    "generate",
    "generate_batch",
    "load_runs",
    "load_target",
    "load_trace",
    "replay",
    "stream",
    "train",
    "tune",
]


# The modules that are searched, in order, for a public name. They are imported on first use, so
# that `specdec --help` need not load MLX and transformers.
_HOMES = (
    "target",
    "load",
    "sampling",
    "speculation",
    "costs",
    "gates",
    "engine",
    "grammar",
    "api",
    "learned",
    "training",
    "conformance",
    "traces",
)
_WITHOUT_MLX = {
    "load_runs": "analysis",
    "CostTable": "costs",
    "expected_speedup": "costs.closed_form",
}


def __getattr__(name: str) -> Any:
    homes = [_WITHOUT_MLX[name]] if name in _WITHOUT_MLX else _HOMES
    for home in homes if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"specdec.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'specdec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
