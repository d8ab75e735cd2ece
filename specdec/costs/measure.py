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

CONTEXTS = (128, 2048)
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 24, 32)
WIDTHS = (1, 2, 3, 4, 8, 16)
PROMPTS = (32, 128)  # for catching up. The long context is timed too, but only once
SWEEPS = 9
WIDE, WIDE_SWEEPS = 8, 3  # points wider than this are slow and seldom chosen, so get fewer
BATCHES, BATCH_CONTEXT = (1, 2, 4, 16), 8
VERIFY_SECONDS, DRAFT_SECONDS, BATCH_SECONDS = 24.0, 12.0, 2.0
# Timed however long they take. A curve without them would price a draft as so many plain steps.
NEEDED, NEEDED_SWEEPS = (1, 2, 4, 8), 2

Pause = Callable[[], None]  # called after each sweep
Point = tuple[int, int]  # (context, rows or width)
REFERENCE: Point = (0, 1)  # stands for the plain step that is timed beside a drafter


def measure_verify(target: Target, pause: Pause = lambda: None) -> Curves:
    timer = VerifyTimer(target)
    jobs = {(c, rows): partial(timer, c, rows) for c in _contexts(target) for rows in ROWS}
    jobs |= {(c, 1): partial(timer.plain_step, c) for c in _contexts(target)}
    return _as_curves(_sweep("Timing verify passes", jobs, VERIFY_SECONDS, pause))


def measure_draft(
    target: Target, drafter: Drafter, verify_ms: Curves, pause: Pause
) -> tuple[Curves, dict[int, float]]:
    """The drafter's curves by context and width, and its catch-up time by rows.

    The machine may be busier or calmer than when `verify_ms` was measured. So a plain step is
    timed alongside, and the drafter's times are scaled to make that step agree with the table.
    """
    drafter.attach(target)
    draft, contexts = DraftTimer(target, drafter), _contexts(target)
    verify, shortest = VerifyTimer(target), min(verify_ms)

    def after_a_pass(context: int, width: int) -> float:
        verify(shortest, 1)  # pushes a small drafter's weights out of the caches, as in a round
        return draft(context, width)

    jobs: dict[Point, Callable[[], float]] = {REFERENCE: partial(verify.plain_step, shortest)}
    jobs |= {(c, w): partial(after_a_pass, c, w) for c in contexts for w in WIDTHS}
    with restoring(drafter):
        draft.first_draft(BATCH_CONTEXT)  # warms up
        times = _sweep(f"Timing {drafter.name}", jobs, DRAFT_SECONDS, pause)
        samples = {min(rows, contexts[0]): 3 for rows in PROMPTS} | dict.fromkeys(contexts[1:], 1)
        first = {n: 1000 * min(draft.first_draft(n) for _ in range(k)) for n, k in samples.items()}
    scale = verify_ms[shortest][1] / times.pop(REFERENCE)
    usual = min(ms for (_, width), ms in times.items() if width == 1)
    catch_up = {rows: round(max(0.0, ms - usual) * scale, 4) for rows, ms in first.items()}
    return _as_curves({point: ms * scale for point, ms in times.items()}), catch_up


def measure_batching(target: Target, drafter: Drafter, pause: Pause) -> dict[int, float]:
    """{sequences: the time to draft a token for them together, over the time for one}"""
    timer = DraftTimer(target, drafter)
    jobs = {(BATCH_CONTEXT, n): partial(timer, BATCH_CONTEXT, 1, n) for n in BATCHES}
    with restoring(drafter):
        times = _sweep(f"Timing batches of {drafter.name}", jobs, BATCH_SECONDS, pause)
    return {n: round(ms / times[BATCH_CONTEXT, 1], 3) for (_, n), ms in sorted(times.items())}


def _sweep(
    label: str, jobs: Mapping[Point, Callable[[], float]], seconds: float, pause: Pause
) -> dict[Point, float]:
    """Each point's time in milliseconds. Points not in `NEEDED` are skipped if time runs out.

    Each context has its own share of the time, so that a slow one cannot starve the others.
    """
    contexts = {context for context, _ in jobs}
    left = dict.fromkeys(contexts, seconds / len(contexts - {REFERENCE[0]}))
    per_row = dict.fromkeys(contexts, 0.0)  # what the latest job suggests that the next will take
    samples: dict[Point, list[float]] = {}
    order, shuffler = sorted(jobs, key=lambda p: (p[1] not in NEEDED, p[::-1])), random.Random(0)
    with progress_bar(label, "sweeps") as progress:
        for sweep in range(SWEEPS):
            for point in order:
                context, size = point
                expected = samples[point][0] if point in samples else per_row[context] * size
                fits = expected <= left[context] and (sweep < WIDE_SWEEPS or size <= WIDE)
                if not (fits or (size in NEEDED and sweep < NEEDED_SWEEPS)):
                    continue
                started = perf_counter()
                samples.setdefault(point, []).append(jobs[point]())
                left[context] -= perf_counter() - started
                per_row[context] = samples[point][-1] / size
            order = shuffler.sample(sorted(samples), len(samples))
            pause()
            progress(sweep + 1, SWEEPS)
    return {point: 1000 * sorted(times)[len(times) // 4] for point, times in samples.items()}


def _contexts(target: Target) -> list[int]:
    room = max(1, target.context_length - 2 * max(ROWS))
    return sorted({min(context, room) for context in CONTEXTS})


def _as_curves(times: dict[Point, float]) -> Curves:
    curves: Curves = {}
    for (context, size), ms in sorted(times.items()):
        curves.setdefault(context, {})[size] = max(round(ms, 4), 1e-4)
    # A context that ran out of time early would make its wide rows look dearer than they are.
    most = max(map(len, curves.values()))
    return {context: curve for context, curve in curves.items() if 2 * len(curve) > most}
