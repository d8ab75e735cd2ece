"""Stateless random numbers, each a hash of what it is drawn for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Draws:
    """A sequence's random numbers. Each depends only on (seed, sequence id, position, purpose),
    so not on the drafter, the width, or the other prompts."""

    seed: int
    sequence_id: str

    @classmethod
    def for_sequence(
        cls, seed: int, sequence_id: str | None, prompt: Sequence[int], sample: int = 0
    ) -> "Draws":
        """A sequence with no id of its own is known by its prompt."""
        if sequence_id is None:
            sequence_id = hashlib.sha256(repr(list(prompt)).encode()).hexdigest()
        return cls(seed, f"{sequence_id}\0sample {sample}" if sample else sequence_id)

    def key(self, position: int, purpose: str) -> int:
        """64 random bits."""
        name = f"{self.seed}\0{self.sequence_id}\0{position}\0{purpose}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")

    def uniform(self, position: int, purpose: str) -> float:
        """In [0, 1)."""
        return (self.key(position, purpose) >> 11) * 2.0**-53
