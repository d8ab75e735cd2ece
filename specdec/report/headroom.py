"""Where a round's time goes, and what removing each cost would gain."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.metrics import OUTPUT
from specdec.analysis.speedups import over_plain
from specdec.costs.table import TablePrices
from specdec.report.markup import Table
from specdec.report.tables import number

PHASES = ["draft_ms", "verify_ms", "other_ms"]


def headroom_table(methods: Sequence[Method]) -> Table | None:
    rows = []
    for method in methods:
        if (prices := method.prices) is None:
            continue
        r, speedup = method.rounds, over_plain(method.generations)["speedup"]
        times = r[PHASES].sum()
        shares = (number(share, ".0%") for share in times / times.sum())
        figures = map(number, [speedup, *imagined_speedups(r, prices, speedup)])
        rows.append([method.label, number(times.sum() / len(r), ".1f"), *shares, *figures])
    header = ["Method", "Round, ms", "Draft", "Verify", "Other", "Speed-up"]
    header += ["Perfect gate", "Free drafter", "Free rows"]
    caption = "Where a round's time goes, and the speed-up with one cost taken away."
    note = (
        "The last three are estimates for the same rounds, so none passes the tokens a round. A "
        "perfect gate drafts only what is accepted. Replay shows what longer drafts would add."
    )
    return Table("headroom", caption, header, rows, notes=[note]) if rows else None


def imagined_speedups(r: pd.DataFrame, prices: TablePrices, speedup: float) -> list[float]:
    """With a perfect gate, with a free drafter, and with free rows.

    A round is a plain step, as the run timed one, and what its further rows and its drafting
    added. The table only says what share of those measured times a shorter draft would take.
    """
    context, plain_ms = int(r.context.mean()), speedup * r[PHASES].to_numpy().sum()
    step_ms = plain_ms / r.emitted.sum()

    def share(price: Callable[[int], float], needed: pd.Series, spent: pd.Series) -> pd.Series:
        priced = {size: price(int(size)) for size in np.union1d(needed, spent)}
        shares = (needed.map(priced) / spent.map(priced)).clip(0, 1).fillna(1)
        return shares.where(needed > 0, 0)

    def further_rows(count: int) -> float:
        return prices.verify(count + 1, context) - prices.verify(1, context)

    rows_ms = r.verify_ms - step_ms
    needed_rows = rows_ms * share(further_rows, r.accepted, r.rows - 1)
    drafting = r.draft_ms * share(lambda width: prices.draft(width, context), r.accepted, r.drafted)
    # An output's first round has the drafter's prefill, which is needed if any draft is.
    is_used = r.groupby(["run", *OUTPUT], observed=True).accepted.transform("max") > 0
    drafting = drafting.mask(is_used & (r["round"] == 0), r.draft_ms)
    added = (
        drafting + needed_rows + r.other_ms.where(r.accepted > 0, 0),
        rows_ms + r.other_ms,
        r.draft_ms + r.other_ms,
    )
    # Noise aside, taking a cost away makes no round dearer, and none cheaper than a plain step.
    spent_ms = (r[PHASES].sum(axis=1) - step_ms).sum()
    return [plain_ms / (len(r) * step_ms + max(0, min(ms.sum(), spent_ms))) for ms in added]
