"""Times set-ups against plain decoding on a set of prompts, and records the results."""

from specdec.runs.compare import Pair, Setup, check_lengths, compare
from specdec.runs.experiment import Arm, Outcome, run_experiment
from specdec.runs.inputs import LazyTarget
from specdec.runs.manifest import make_manifest

__all__ = [
    "Arm",
    "LazyTarget",
    "Outcome",
    "Pair",
    "Setup",
    "check_lengths",
    "compare",
    "make_manifest",
    "run_experiment",
]
