"""Prompts in, records out."""

from specdec.runs.compare import Pair, check_lengths, compare
from specdec.runs.manifest import make_manifest
from specdec.runs.prompts import Conversation, read_prompts, select_prompts
from specdec.runs.writer import RunWriter

__all__ = [
    "Conversation",
    "Pair",
    "RunWriter",
    "check_lengths",
    "compare",
    "make_manifest",
    "read_prompts",
    "select_prompts",
]
