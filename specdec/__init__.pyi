from .analysis.records import Runs
from .api import generate, generate_batch, stream
from .checks.drafter import check_drafter
from .checks.gate import check_gate
from .cli.auto import auto_drafter
from .costs import CostTable
from .costs.closed_form import expected_speedup
from .costs.store import tune
from .engine import Chunk, Engine, Generation, Request, Round
from .engine.grammar import Grammar
from .errors import SpecdecError
from .gates import (
    BanditGate,
    CostGate,
    DDTreeGate,
    Eagle2Gate,
    FixedGate,
    HeuristicGate,
    ReferenceGate,
    ThresholdGate,
)
from .learned import LearnedDrafter, Loss
from .loading.load import load_target
from .prompts import read_prompts
from .report.records import Records, load_runs
from .report.write import write_report
from .runs.arms import Arm
from .runs.experiment import run_experiment
from .sampling import AcceptRule, Node, Sampler, Sampling, TreeRule
from .sampling.rejection import Rng
from .speculation import (
    Branching,
    Candidate,
    CompositeDrafter,
    CompositeState,
    Constraint,
    Draft,
    DraftContext,
    DraftCursor,
    Drafter,
    Features,
    Gate,
    Prices,
    Situation,
    Verification,
)
from .target import Cache, PrefixCache, Rows, Target
from .traces import Replay, Trace, load_trace, replay
from .traces.record import record_trace
from .training import FineTuner, OnlineDrafter, train

__all__ = [
    "AcceptRule",
    "Arm",
    "BanditGate",
    "Branching",
    "Cache",
    "Candidate",
    "Chunk",
    "CompositeDrafter",
    "CompositeState",
    "Constraint",
    "CostGate",
    "CostTable",
    "DDTreeGate",
    "Draft",
    "DraftContext",
    "DraftCursor",
    "Drafter",
    "Eagle2Gate",
    "Engine",
    "Features",
    "FineTuner",
    "FixedGate",
    "Gate",
    "Generation",
    "Grammar",
    "HeuristicGate",
    "LearnedDrafter",
    "Loss",
    "Node",
    "OnlineDrafter",
    "PrefixCache",
    "Prices",
    "Records",
    "ReferenceGate",
    "Replay",
    "Request",
    "Rng",
    "Round",
    "Rows",
    "Runs",
    "Sampler",
    "Sampling",
    "Situation",
    "SpecdecError",
    "Target",
    "ThresholdGate",
    "Trace",
    "TreeRule",
    "Verification",
    "auto_drafter",
    "check_drafter",
    "check_gate",
    "expected_speedup",
    "generate",
    "generate_batch",
    "load_runs",
    "load_target",
    "load_trace",
    "read_prompts",
    "record_trace",
    "replay",
    "run_experiment",
    "stream",
    "train",
    "tune",
    "write_report",
]
