"""Keeps the caches of earlier texts, so that a prompt which starts alike need not run again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm

import mlx.core as mx
import numpy as np

from specdec.chat.media import keyed, media_of
from specdec.errors import check_integer
from specdec.target.cache import Cache
from specdec.target.model import Target
from specdec.target.network import PREFILL_CHUNK, Tap

MAX_PREFIXES = 128  # since a lookup compares the prompt with each
# Shares of the budget, so that one long text leaves room for others.
TEXT_SHARE = 7 / 8
SNAPSHOTS_SHARE = 1 / 2  # for a text together with the snapshots of its starts


@dataclass(eq=False)
class Prefix:
    tokens: np.ndarray  # all that the cache was fed
    cache: Cache
    taps: dict[Tap, mx.array]  # (tokens, hidden) each
    scope: str

    @cached_property
    def nbytes(self) -> int:
        return self.cache.nbytes + sum(states.nbytes for states in self.taps.values())

    def common_length(self, tokens: np.ndarray, taps: Iterable[Tap], scope: str) -> int:
        if scope != self.scope or not self.taps.keys() >= set(taps):
            return 0
        size = min(len(tokens), len(self.tokens))
        differing = np.flatnonzero(tokens[:size] != self.tokens[:size])
        return int(differing[0]) if len(differing) else size

    def shared_length(self, tokens: np.ndarray, taps: Iterable[Tap], scope: str) -> int:
        """How many leading `tokens` a fork of this prefix can supply, with those taps."""
        common = self.common_length(tokens, taps, scope)
        return common if self.cache.is_trimmable or common == len(self.tokens) else 0

    def extends(self, other: "Prefix") -> bool:
        return self.common_length(other.tokens, other.taps, other.scope) == len(other.tokens)


class PrefixCache:
    """Past `max_bytes`, it drops what was used least recently. A hit never changes a token.

    Args:
        block: a part of a stored text is reused only in whole blocks of so many tokens. A hit then
            cannot confirm guesses at that text a token at a time.
    """

    def __init__(self, target: Target, max_bytes: int = 2**30, block: int = 1) -> None:
        check_integer("max_bytes", max_bytes, 0)
        check_integer("block", block, 1)
        self.target, self.max_bytes, self._block = target, max_bytes, block
        self._prefixes: list[Prefix] = []  # the most recently used last

    @property
    def nbytes(self) -> int:
        """A page that several prefixes share is counted for each."""
        return sum(prefix.nbytes for prefix in self._prefixes)

    def fetch(
        self, prompt: Sequence[int], taps: Sequence[Tap] = (), scope: str = ""
    ) -> tuple[Cache, dict[Tap, mx.array]] | None:
        """A cache of its own for the longest start of `prompt` that was stored in this `scope`,
        with those rows' taps. At least one token is left to run, since its logits are needed."""
        tokens = keyed(prompt[:-1], media_of(prompt))
        lengths = {
            prefix: self._usable(prefix.shared_length(tokens, taps, scope), prefix.cache)
            for prefix in self._prefixes
        }
        best = max(lengths, key=lengths.__getitem__, default=None)
        if best is None or not (length := lengths[best]):
            return None
        self._prefixes.remove(best)
        self._prefixes.append(best)
        return best.cache.fork(length), {tap: best.taps[tap][:length] for tap in taps}

    def store(
        self,
        tokens: Sequence[int],
        cache: Cache,
        taps: Mapping[Tap, mx.array],
        prompt_length: int,
        scope: str = "",
        is_spare: bool = False,
    ) -> None:
        """Keeps a fork of `cache`, which holds a start of `tokens` and has no pending rows.

        A cache that `is_spare` will not be used again, so it is kept itself, with no copy.
        """
        length = cache.length if self.target.exact else min(cache.length, prompt_length)
        length = self._usable(length, cache)
        if not length or not (cache.is_trimmable or length == cache.length):
            return
        if length < prompt_length and length % self._block:  # a snapshot is a part of a text too
            return
        fed = keyed(tokens[:length], cache.media)
        if any(prefix.shared_length(fed, taps, scope) == length for prefix in self._prefixes):
            return
        states = {tap: rows[:length] for tap, rows in taps.items()}
        new = Prefix(fed, cache if is_spare else cache.fork(length), states, scope)
        new.cache.media = None  # it would hold the images, and count them in no budget
        if new.nbytes > TEXT_SHARE * self.max_bytes:
            return
        mx.eval(new.taps)
        starts = {prefix for prefix in self._prefixes if new.extends(prefix)}
        dropped = starts if cache.is_trimmable else starts - set(self._snapshots(new, starts))
        self._prefixes = [*(p for p in self._prefixes if p not in dropped), new][-MAX_PREFIXES:]
        excess = self.nbytes - self.max_bytes
        while excess > 0:
            excess -= self._prefixes.pop(0).nbytes

    def _snapshots(self, new: Prefix, starts: Iterable[Prefix]) -> Iterator[Prefix]:
        """The starts of a text that are worth keeping beside a cache that cannot be trimmed.

        A template may rewrite the last turn, so the latest two stay. So do those whose lengths are
        powers of two, for other chats with the same system prompt.
        """
        room = SNAPSHOTS_SHARE * self.max_bytes - new.nbytes
        for rank, prefix in enumerate(sorted(starts, key=lambda prefix: -len(prefix.tokens))):
            if (rank < 2 or len(prefix.tokens).bit_count() == 1) and prefix.nbytes <= room:
                room -= prefix.nbytes
                yield prefix

    def _usable(self, length: int, cache: Cache) -> int:
        """Where rounding depends on a pass's rows, only a prompt's whole chunks are reused, so that
        the passes which remain are those of a cold start."""
        block = self._block if cache.is_trimmable else 1
        return length - length % (block if self.target.exact else lcm(block, PREFILL_CHUNK))
