"""Divides the memory that the weights leave between running requests and stored prefixes."""

from typing import NamedTuple

import mlx.core as mx

from specdec.engine.scheduler import cache_size
from specdec.system.memory import memory_size
from specdec.target import Target

USABLE_SHARE = 0.8  # the rest is for the passes, a drafter's caches and other programs
AGENT_TOKENS = 30_000 + 4096  # a long chat, and its answer
MIN_BYTES = 256 << 20  # where the weights leave nothing, a short request may still swap its way


class Budgets(NamedTuple):
    cache_bytes: int
    prefix_bytes: int


def default_budgets(target: Target) -> Budgets:
    """Half each, unless one agent's chat needs more. Call it once the drafter has loaded."""
    weights = max(mx.get_active_memory(), target.network.nbytes)
    usable = max(int(USABLE_SHARE * (memory_size() - weights)), MIN_BYTES)
    chat = int(cache_size(target)(min(AGENT_TOKENS, target.context_length))) + 1
    running = max(usable // 2, min(chat, usable))
    return Budgets(running, usable - running)
