from .analysis import load_runs
from .api import generate, generate_batch, stream
from .checks.drafter import check_drafter
from .checks.gate import check_gate
from .costs import CostTable
from .costs.closed_form import expected_speedup
from .costs.store import tune
from .engine import Chunk, Engine, Generation, Request, Round
from .engine.grammar import Grammar
from .errors import SpecdecError
from .gates import (
    BanditGate,
    CostGate,
    FixedGate,
    HeuristicGate,
    ReferenceGate,
    ThresholdGate,
)
from .learned import LearnedDrafter, Loss
from .loading.load import load_target
from .sampling import AcceptRule, Sampling
from .speculation import (
    CompositeDrafter,
    CompositeState,
    Constraint,
    Draft,
    DraftContext,
    DraftCursor,
    Drafter,
    Gate,
    Situation,
    Verification,
)
from .target import Cache, PrefixCache, Rows, Target
from .traces import load_trace, replay
from .training import train

__all__ = [
    "AcceptRule",
    "BanditGate",
    "Cache",
    "Chunk",
    "CompositeDrafter",
    "CompositeState",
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
