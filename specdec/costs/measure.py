"""Measures cost curves.

Noise comes in bursts, and only ever adds time. So every point is timed once a sweep, in shuffled
order, and keeps its lower quartile: a burst costs many points a sample each, and moves none.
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
PROMPTS = (32, 128)  # catching up is timed on these. The long context is timed too, but only once
SWEEPS = 9
WIDE, WIDE_SWEEPS = 8, 3  # points wider than this are slow and seldom chosen, so get fewer
BATCHES, BATCH_LENGTH = (1, 2, 4, 16), 8
VERIFY_SECONDS, DRAFT_SECONDS, BATCH_SECONDS = 24.0, 12.0, 2.0
# These are timed however long they take, or a draft would be priced as so many plain steps.
NEEDED, NEEDED_SWEEPS = (1, 2, 4, 8), 2

Pause = Callable[[], None]  # it is called after each sweep
Point = tuple[int, int]  # (cache length, rows or width)
REFERENCE: Point = (0, 1)  # stands for the plain step that is timed beside a drafter


def measure_verify(target: Target, pause: Pause = lambda: None) -> Curves:
    timer = VerifyTimer(target)
    lengths = _cache_lengths(target)
    jobs = {(n, rows): partial(timer, n, rows) for n in lengths for rows in ROWS}
    jobs |= {(n, 1): partial(timer.plain_step, n) for n in lengths}
    return _as_curves(_sweep("Timing verify passes", jobs, VERIFY_SECONDS, pause))


def measure_draft(
    target: Target, drafter: Drafter, verify_ms: Curves, pause: Pause
) -> tuple[Curves, dict[int, float]]:
    """The drafter's curves by context and width, and its catch-up time by rows.

    The machine may be busier or calmer than when `verify_ms` was measured. So a plain step is
    timed alongside, and the drafter's times are scaled to make that step agree with the table.
    """
    drafter.attach(target)
    draft, verify = DraftTimer(target, drafter), VerifyTimer(target)
    lengths, shortest = _cache_lengths(target), min(verify_ms)

    def after_a_pass(length: int, width: int) -> float:
        verify(shortest, 1)  # pushes a small drafter's weights out of the caches, as in a round
        return draft(length, width)

    jobs: dict[Point, Callable[[], float]] = {REFERENCE: partial(verify.plain_step, shortest)}
    jobs |= {(n, w): partial(after_a_pass, n, w) for n in lengths for w in WIDTHS}
    with restoring(drafter):
        draft.first_draft(BATCH_LENGTH)  # warms up
        times = _sweep(f"Timing {drafter.name}", jobs, DRAFT_SECONDS, pause)
        samples = {min(rows, lengths[0]): 3 for rows in PROMPTS} | dict.fromkeys(lengths[1:], 1)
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
    left = dict.fromkeys(lengths, seconds / len(lengths - {REFERENCE[0]}))
    per_row = dict.fromkeys(lengths, 0.0)  # what the latest job suggests that the next will take
    samples: dict[Point, list[float]] = {}
    order = sorted(jobs, key=lambda p: (p[1] not in NEEDED, p[::-1]))
    shuffler = random.Random(0)
    with progress_bar(label, "sweeps") as progress:
        for sweep in range(SWEEPS):
            for point in order:
                length, size = point
                expected = samples[point][0] if point in samples else per_row[length] * size
                fits = expected <= left[length] and (sweep < WIDE_SWEEPS or size <= WIDE)
                if not (fits or (size in NEEDED and sweep < NEEDED_SWEEPS)):
                    continue
                started = perf_counter()
                samples.setdefault(point, []).append(jobs[point]())
                left[length] -= perf_counter() - started
                per_row[length] = samples[point][-1] / size
            order = shuffler.sample(sorted(samples), len(samples))
            pause()
            progress(sweep + 1, SWEEPS)
    return {point: 1000 * sorted(times)[len(times) // 4] for point, times in samples.items()}


def _cache_lengths(target: Target) -> list[int]:
    room = max(1, target.context_length - 2 * max(ROWS))
    return sorted({min(length, room) for length in CACHE_LENGTHS})


def _as_curves(times: dict[Point, float]) -> Curves:
    curves: Curves = {}
    for (length, size), ms in sorted(times.items()):
        curves.setdefault(length, {})[size] = max(round(ms, 4), 1e-4)
    # A context that ran out of time early would make its wide rows look dearer than they are.
    longest = max(map(len, curves.values()))
    return {length: curve for length, curve in curves.items() if 2 * len(curve) > longest}
