"""Where a round's time goes, and what removing each cost would gain."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from specdec.analysis.methods import Method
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
        imagined = [speedup * times.sum() / ms for ms in _imagined_ms(r, prices)]
        shares = (number(share, ".0%") for share in times / times.sum())
        mean = number(times.sum() / len(r), ".1f")
        rows.append([method.label, mean, *shares, *map(number, [speedup, *imagined])])
    header = ["Method", "Round, ms", "Draft", "Verify", "Other", "Speed-up"]
    header += ["Perfect gate", "Free drafter", "Free rows"]
    caption = "Where a round's time goes, and the speed-up with one cost taken away."
    note = (
        "The last three are estimates: the same rounds, priced again from the cost table. A "
        "perfect gate drafts only what is accepted. Replay shows what longer drafts would add."
    )
    return Table("headroom", caption, header, rows, notes=[note]) if rows else None


def _imagined_ms(r: pd.DataFrame, prices: TablePrices) -> list[float]:
    """The total with a perfect gate, with a free drafter, and with free rows."""
    context = int(r.context.mean())

    def priced(price: Callable[[int, int], float], sizes: pd.Series) -> pd.Series:
        return sizes.map({size: price(int(size), context) for size in sizes.unique()})

    verify = r.verify_ms / priced(prices.verify, r.rows)  # measured over priced
    needed = np.minimum(r.draft_ms, priced(prices.draft, r.accepted))
    drafting = r.draft_ms.where(r["round"] == 0, needed)  # the first has the drafter's prefill
    totals = (
        drafting + verify * priced(prices.verify, r.accepted + 1),
        r.verify_ms,
        r.draft_ms + verify * prices.verify(1, context),
    )
    return [float((total_ms + r.other_ms).sum()) for total_ms in totals]
