"""From logits to tokens: seeded draws and the acceptance rule."""

from specdec.sampling.keys import Draws
from specdec.sampling.rules import RULES, Match, find_rule
from specdec.sampling.sampler import LogitsProcessor, Sampler, Sampling

__all__ = ["RULES", "Draws", "LogitsProcessor", "Match", "Sampler", "Sampling", "find_rule"]
