"""Prompts in, records out."""

from specdec.runs.compare import Pair, check_lengths, compare
from specdec.runs.experiment import Arm, Outcome, run_experiment
from specdec.runs.inputs import LazyTarget
from specdec.runs.manifest import make_manifest
from specdec.runs.prompts import Conversation, read_prompts, select_prompts

__all__ = [
    "Arm",
    "Conversation",
    "LazyTarget",
    "Outcome",
    "Pair",
    "check_lengths",
    "compare",
    "make_manifest",
    "read_prompts",
    "run_experiment",
    "select_prompts",
]
