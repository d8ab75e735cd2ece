"""From logits to tokens: seeded draws and the acceptance rules."""

from specdec.sampling.keys import Draws
from specdec.sampling.rejection import AcceptRule, Rng, find_rule
from specdec.sampling.sampler import DraftSampler, LogitsProcessor, Sampler, Sampling
