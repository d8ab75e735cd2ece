"""The engine's clock, and each sequence's share of its time. Neither waits for the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from specdec.engine.outputs import Round


@dataclass
class Pause:
    seconds: float = 0.0


class Clock:
    def __init__(self) -> None:
        self.last = perf_counter()
        self._paused = 0.0

    def lap(self) -> float:
        """Seconds since the last lap, less any pauses."""
        before, self.last = self.last, perf_counter()
        paused, self._paused = self._paused, 0.0
        return self.last - before - paused

    @contextmanager
    def paused(self) -> Iterator[Pause]:
        pause = Pause()
        started = perf_counter()
        try:
            yield pause
        finally:
            pause.seconds = perf_counter() - started
            self._paused += pause.seconds


@dataclass(slots=True)
class Times:
    """The times of one sequence. Only its methods change them."""

    rounds: list[Round] = field(default_factory=list)
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0
    drafter_seconds: float = 0.0  # the drafter's time since the last round, which the next pays
    _admitted: float = 0.0

    def admit(self, now: float) -> None:
        self._admitted = now

    def note_first_token(self, now: float) -> None:
        self.first_token_seconds = now - self._admitted

    def add_prefill(self, seconds: float) -> None:
        self.prefill_seconds += seconds

    def add_drafting(self, seconds: float) -> None:
        self.drafter_seconds += seconds

    def add_round(self, round: Round) -> None:
        """`round` must count `drafter_seconds`."""
        self.rounds.append(round)
        self.drafter_seconds = 0.0

    def round_from(self, cache_length: int) -> Round | None:
        """The last round, if it started from a cache of that length."""
        return self.rounds[-1] if self.rounds and self.rounds[-1].context == cache_length else None
