"""From logits to tokens: seeded draws and the acceptance rules."""

from specdec.sampling.keys import Draws
from specdec.sampling.rules import Rule, Verdict, find_rule
from specdec.sampling.sampler import DraftSampler, LogitsProcessor, Sampler, Sampling

__all__ = [
    "DraftSampler",
    "Draws",
    "LogitsProcessor",
    "Rule",
    "Sampler",
    "Sampling",
    "Verdict",
    "find_rule",
]
