"""Times a pass, and shares that time among its sequences. It adds no waits of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

from specdec.engine.batch import ScheduledRows
from specdec.engine.outputs import Round


@dataclass
class Pause:
    seconds: float = 0.0


class Clock:
    def __init__(self) -> None:
        self.last, self._paused = perf_counter(), 0.0

    def lap(self) -> float:
        """Seconds since the last lap, less any pauses."""
        before, self.last = self.last, perf_counter()
        paused, self._paused = self._paused, 0.0
        return self.last - before - paused

    @contextmanager
    def paused(self) -> Iterator[Pause]:
        pause, started = Pause(), perf_counter()
        try:
            yield pause
        finally:
            pause.seconds = perf_counter() - started
            self._paused += pause.seconds


def share_time(
    batch: list[ScheduledRows], drafting: float, verifying: float, other: float, idle: float
) -> None:
    """Records the rounds, so that the sequences' times add up to the wall clock's.

    `idle` is the caller's time between two steps. A step in flight hides it in `verifying`, so it
    counts in every round alike: a slow caller must not favour a drafter over plain decoding.
    """
    total, decoding = sum(map(len, batch)), sum(not rows.is_prompt for rows in batch)
    for rows in batch:
        sequence, share = rows.sequence, len(rows) / max(total, 1)
        if rows.is_prompt:
            sequence.prefill_seconds += share * (verifying + other + (0 if decoding else drafting))
        elif rows.emitted:
            own, sequence.drafter_seconds = sequence.drafter_seconds, 0.0
            round = Round(
                width=rows.width,
                drafted=rows.draft.depth,
                rows=len(rows),
                accepted=len(rows.accepted),
                emitted=len(rows.emitted),
                context=rows.context,
                draft_ms=1000 * (drafting / decoding + own),
                verify_ms=1000 * verifying * share,
                other_ms=1000 * (other * share + idle / decoding),
                notes=rows.notes,
                rejected=rows.rejected,
            )
            sequence.rounds.append(round)
