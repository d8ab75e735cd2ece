"""Keeps the caches of earlier texts, so that a prompt which starts alike need not run again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from specdec.chat.media import keyed, media_of
from specdec.errors import check_integer
from specdec.target.cache import Cache
from specdec.target.model import Target
from specdec.target.network import PREFILL_CHUNK, Tap

MAX_PREFIXES = 128  # since a lookup compares the prompt with each


@dataclass(eq=False)
class Prefix:
    tokens: np.ndarray  # all that the cache was fed
    cache: Cache
    taps: dict[Tap, mx.array]  # (tokens, hidden) each

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(states.nbytes for states in self.taps.values())

    def shared_length(self, tokens: np.ndarray, taps: Sequence[Tap]) -> int:
        """How many leading `tokens` a fork of this prefix can supply, with those taps."""
        size = min(len(tokens), len(self.tokens))
        differing = np.flatnonzero(tokens[:size] != self.tokens[:size])
        common = int(differing[0]) if len(differing) else size
        can_fork = self.cache.is_trimmable or common == len(self.tokens)
        return common if can_fork and self.taps.keys() >= set(taps) else 0


class PrefixCache:
    """Past `max_bytes`, it drops what was used least recently. A hit never changes a token."""

    def __init__(self, target: Target, max_bytes: int = 2**30) -> None:
        check_integer("max_bytes", max_bytes, 0)
        self.target, self.max_bytes = target, max_bytes
        self._prefixes: list[Prefix] = []  # the most recently used last

    @property
    def nbytes(self) -> int:
        """A page that several prefixes share is counted for each."""
        return sum(prefix.nbytes for prefix in self._prefixes)

    def fetch(
        self, prompt: Sequence[int], taps: Sequence[Tap] = ()
    ) -> tuple[Cache, dict[Tap, mx.array]] | None:
        """A cache of its own for the longest known start of `prompt`, with those rows' taps. At
        least one token is left to run, since its logits are needed."""
        tokens = keyed(prompt[:-1], media_of(prompt))
        lengths = {
            prefix: self._usable(prefix.shared_length(tokens, taps)) for prefix in self._prefixes
        }
        best = max(lengths, key=lengths.__getitem__, default=None)
        if best is None or not (length := lengths[best]):
            return None
        self._prefixes.remove(best)
        self._prefixes.append(best)
        return best.cache.fork(length), {tap: best.taps[tap][:length] for tap in taps}

    def store(
        self, tokens: Sequence[int], cache: Cache, taps: Mapping[Tap, mx.array], prompt_length: int
    ) -> None:
        """Keeps a fork of `cache`, which holds a start of `tokens` and has no pending rows."""
        length = cache.length if self.target.exact else min(cache.length, prompt_length)
        length = self._usable(length)
        if not length or not (cache.is_trimmable or length == cache.length):
            return
        fed = keyed(tokens[:length], cache.media)
        if any(prefix.shared_length(fed, list(taps)) == length for prefix in self._prefixes):
            return
        new = Prefix(fed, cache.fork(length), {tap: rows[:length] for tap, rows in taps.items()})
        if new.nbytes > self.max_bytes:
            return
        mx.eval(new.taps)
        kept = [
            p for p in self._prefixes if new.shared_length(p.tokens, list(p.taps)) < len(p.tokens)
        ]
        self._prefixes = [*kept, new][-MAX_PREFIXES:]
        excess = self.nbytes - self.max_bytes
        while excess > 0:
            excess -= self._prefixes.pop(0).nbytes

    def _usable(self, length: int) -> int:
        """Where rounding depends on a pass's rows, only a prompt's whole chunks are reused, so that
        the passes which remain are those of a cold start."""
        return length if self.target.exact else length - length % PREFILL_CHUNK
