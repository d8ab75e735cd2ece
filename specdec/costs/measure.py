"""Measures cost curves.

Noise comes in bursts, and only ever adds time. So every point is timed once a sweep, in shuffled
order, and keeps its lower quartile: a burst costs many points a sample each, and moves none.
A `quick` measurement has only the points that are always needed, at the shortest context.
"""

import random
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter

from specdec.costs.curves import Curves
from specdec.costs.timers import DraftTimer, VerifyTimer
from specdec.speculation import Drafter, restoring
from specdec.system.progress import progress_bar
from specdec.target import Target

CACHE_LENGTHS = (128, 2048)
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 24, 32)
WIDTHS = (1, 2, 3, 4, 8, 16)
PROMPTS = (32, 128)  # catching up is timed on these, and on the long context
SWEEPS = 18  # at most; on a shared host, half as many leave some points a quarter off
MIN_SAMPLES = 2  # a point is left out, rather than timed once
WIDE, WIDE_SWEEPS = 8, 3  # points wider than this are slow and seldom chosen, so get fewer
BATCHES, BATCH_LENGTH = (1, 2, 4, 16), 8
VERIFY_SECONDS, DRAFT_SECONDS, BATCH_SECONDS = 24.0, 12.0, 2.0
# These are timed however long they take, or a draft would be priced as so many plain steps.
NEEDED, NEEDED_SWEEPS = (1, 2, 4, 8), 3

Pause = Callable[[], None]  # it is called after each sweep
Point = tuple[int, int]  # (cache length, rows or width)
REFERENCE: Point = (0, 1)  # stands for the plain step that is timed beside a drafter


def measure_verify(target: Target, pause: Pause = lambda: None, quick: bool = False) -> Curves:
    timer = VerifyTimer(target)
    lengths = _cache_lengths(target, quick)
    jobs = {(n, rows): partial(timer, n, rows) for n in lengths for rows in ROWS}
    jobs |= {(n, 1): partial(timer.plain_step, n) for n in lengths}
    seconds = 0 if quick else VERIFY_SECONDS
    return _as_curves(_sweep("Timing verify passes", jobs, seconds, pause))


def measure_draft(
    target: Target, drafter: Drafter, verify_ms: Curves, pause: Pause, quick: bool = False
) -> tuple[Curves, dict[int, float]]:
    """The drafter's curves by context and width, and its catch-up time by rows.

    The machine may be busier or calmer than when `verify_ms` was measured. So a plain step is
    timed alongside, and the drafter's times are scaled to make that step agree with the table.
    """
    drafter.attach(target)
    draft, verify = DraftTimer(target, drafter), VerifyTimer(target)
    lengths, shortest = _cache_lengths(target, quick), min(verify_ms)

    def after_a_pass(length: int, width: int) -> float:
        verify(shortest, 1)  # pushes a small drafter's weights out of the caches, as in a round
        return draft(length, width)

    jobs: dict[Point, Callable[[], float]] = {REFERENCE: partial(verify.plain_step, shortest)}
    jobs |= {(n, w): partial(after_a_pass, n, w) for n in lengths for w in WIDTHS}
    with restoring(drafter):
        draft.first_draft(BATCH_LENGTH)  # warms up
        times = _sweep(f"Timing {drafter.name}", jobs, 0 if quick else DRAFT_SECONDS, pause)
        samples = {min(rows, lengths[0]): NEEDED_SWEEPS for rows in PROMPTS}
        samples |= dict.fromkeys(lengths[1:], MIN_SAMPLES)
        first = {n: 1000 * min(draft.first_draft(n) for _ in range(k)) for n, k in samples.items()}
    scale = verify_ms[shortest][1] / times.pop(REFERENCE)
    usual = min(ms for (_, width), ms in times.items() if width == 1)
    catch_up = {rows: round(max(0.0, ms - usual) * scale, 4) for rows, ms in first.items()}
    return _as_curves({point: ms * scale for point, ms in times.items()}), catch_up


def measure_batching(target: Target, drafter: Drafter, pause: Pause) -> dict[int, float]:
    """{sequences: the time to draft a token for them together, over the time for one}"""
    timer = DraftTimer(target, drafter)
    jobs = {(BATCH_LENGTH, n): partial(timer, BATCH_LENGTH, 1, n) for n in BATCHES}
    with restoring(drafter):
        times = _sweep(f"Timing batches of {drafter.name}", jobs, BATCH_SECONDS, pause)
    return {n: round(ms / times[BATCH_LENGTH, 1], 3) for (_, n), ms in sorted(times.items())}


def _sweep(
    label: str, jobs: Mapping[Point, Callable[[], float]], seconds: float, pause: Pause
) -> dict[Point, float]:
    """Each point's time in milliseconds. Points not in `NEEDED` are skipped if time runs out.

    Each context has its own share of the time, so that a slow one cannot starve the others.
    """
    lengths = {length for length, _ in jobs}
    share = seconds / len(lengths - {REFERENCE[0]})
    budgets = {length: TimeBudget(share) for length in lengths}
    samples: dict[Point, list[float]] = {}
    order = sorted(jobs, key=lambda point: (point[1] not in NEEDED, point[::-1]))
    shuffler = random.Random(0)
    with progress_bar(label, "sweeps") as progress:
        for sweep in range(SWEEPS):
            for point in order:
                length, size = point
                if budgets[length].allows(size, sweeps_left=SWEEPS - sweep):
                    started = perf_counter()
                    samples.setdefault(point, []).append(jobs[point]())
                    budgets[length].charge(size, perf_counter() - started)
            untimed = [point for point in order if point not in samples]
            order = shuffler.sample(sorted(samples), len(samples)) + untimed
            pause()
            progress(sweep + 1, SWEEPS)
    return {point: 1000 * sorted(times)[len(times) // 4] for point, times in samples.items()}


class TimeBudget:
    """One context's time. A size is charged at its fastest sample, so a stall is soon forgiven."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._taken: dict[int, list[float]] = {}  # by size, the seconds of each sample

    def charge(self, size: int, seconds: float) -> None:
        self._taken.setdefault(size, []).append(seconds)

    def allows(self, size: int, sweeps_left: int) -> bool:
        count = len(self._taken.get(size, ()))
        if 0 < count < MIN_SAMPLES or (size in NEEDED and count < NEEDED_SWEEPS):
            return True
        if count:
            is_wanted = size <= WIDE or count < WIDE_SWEEPS
            return is_wanted and min(self._taken[size]) <= self._left
        widest = max(self._taken)
        expected = min(self._taken[widest]) * size / widest
        return sweeps_left >= MIN_SAMPLES and MIN_SAMPLES * expected <= self._left

    @property
    def _left(self) -> float:
        charged = (max(len(times), MIN_SAMPLES) * min(times) for times in self._taken.values())
        return self._seconds - sum(charged)


def _cache_lengths(target: Target, quick: bool) -> list[int]:
    room = max(1, target.context_length - 2 * max(ROWS))
    lengths = sorted({min(length, room) for length in CACHE_LENGTHS})
    return lengths[:1] if quick else lengths


def _as_curves(times: dict[Point, float]) -> Curves:
    curves: Curves = {}
    for (length, size), ms in sorted(times.items()):
        curves.setdefault(length, {})[size] = max(round(ms, 4), 1e-4)
    # A context that ran out of time early would make its wide rows look dearer than they are.
    longest = max(map(len, curves.values()))
    return {length: curve for length, curve in curves.items() if 2 * len(curve) > longest}
