"""Holds a measured table against later evidence: a quick measurement, or a run's own rounds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from specdec.costs.measure import measure_draft, measure_verify
from specdec.costs.table import CostTable, TablePrices
from specdec.speculation import Drafter
from specdec.target import Target

TOLERANCE = 1.5  # two times disagree if one is this many times the other
NEGLIGIBLE = 0.25  # a difference under this share of a plain step changes few of a gate's choices
NOISE_MS = 1.0  # a smaller difference may be the system's scheduling alone
MIN_ROUNDS = 8  # fewer rounds of one row count say nothing of its price


def verify_holds(table: CostTable, target: Target) -> bool:
    """Whether a plain step takes about as long now, and wider passes as many steps."""
    ((length, curve),) = measure_verify(target, quick=True).items()
    scale = table.step_ms / curve[1]
    scaled = {rows: ms * scale for rows, ms in curve.items()}
    is_level = _is_near(table.step_ms, curve[1], table.step_ms)
    return is_level and _agree(table.verify_ms.get(length, {}), scaled, table.step_ms)


def draft_holds(table: CostTable, target: Target, drafter: Drafter) -> bool:
    curves, catch_up = measure_draft(target, drafter, table.verify_ms, lambda: None, quick=True)
    ((length, curve),) = curves.items()
    key, step = drafter.cost_key, table.step_ms
    drafts_agree = _agree(table.draft_ms[key].get(length, {}), curve, step)
    return drafts_agree and _agree(table.catch_up_ms[key], catch_up, step)


def rounds_agree(table: CostTable, rounds: Iterable[tuple[int, int, float]]) -> bool:
    """Takes the rows, the context and the verify time of rounds that had a pass to themselves."""
    prices = TablePrices(table, {}, {})
    max_rows = min(map(max, table.verify_ms.values()))
    times = defaultdict(list)  # by rows: each round's time, and its price
    for rows, context, ms in rounds:
        if rows <= max_rows and context <= max(table.verify_ms):
            times[rows].append((ms, prices.verify(rows, context)))
    quartiles = (sorted(t)[len(t) // 4] for t in times.values() if len(t) >= MIN_ROUNDS)
    return all(_is_near(ms, price, table.step_ms) for ms, price in quartiles)


def _agree(then: Mapping[int, float], now: Mapping[int, float], step_ms: float) -> bool:
    return all(_is_near(then[size], now[size], step_ms) for size in then.keys() & now.keys())


def _is_near(one: float, other: float, step_ms: float) -> bool:
    low, high = sorted([one, other])
    return high <= max(TOLERANCE * low, low + NEGLIGIBLE * step_ms, low + NOISE_MS)
