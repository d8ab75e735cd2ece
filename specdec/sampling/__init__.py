"""From logits to tokens: seeded draws and the acceptance rules."""

from specdec.sampling.draft_sampler import DraftSampler
from specdec.sampling.keys import Draws
from specdec.sampling.rejection import AcceptRule, Rng
from specdec.sampling.rules import find_rule
from specdec.sampling.sampler import LogitsProcessor, Sampler, Sampling
from specdec.sampling.trees import Node, TreeRule
