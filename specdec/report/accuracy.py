"""Exact match with a data set's answers, for rules and formats that may change the text."""

from collections.abc import Sequence

import pandas as pd
from scipy import stats

from specdec.analysis.methods import Method
from specdec.analysis.metrics import CUT_OFF, scores
from specdec.analysis.speedups import over_plain
from specdec.analysis.statistics import share_interval
from specdec.report.markup import Table
from specdec.report.tables import number


def accuracy_table(methods: Sequence[Method]) -> Table | None:
    rows = []
    for method in methods:
        if (found := scores(g := method.generations)).empty:
            continue
        change = found.correct - found.baseline_correct
        gained, lost = int((change > 0).sum()), int((change < 0).sum())
        p = stats.binomtest(gained, gained + lost).pvalue if gained + lost else None
        scored = g[g.correct.notna()]
        cut = scored.finish_reason.isin(CUT_OFF)
        shares = map(_share, [found.correct, found.baseline_correct])
        row = [method.label, str(len(found)), *shares, f"{gained} / {lost}", number(p, ".2g")]
        rows.append([*row, f"{cut.sum()}/{len(scored)}", number(over_plain(scored)["speedup"])])
    header = ["Method", "Prompts", "Exact match", "Plain", "Gained / lost", "p", "Cut off"]
    header += ["Speed-up"]
    caption = (
        "Matches with the data set's answers, with 95% intervals, on the prompts that have one."
    )
    note = "p is the sign test against plain decoding. An output that was cut off seldom matches."
    return Table("accuracy", caption, header, rows, notes=[note]) if rows else None


def _share(shares: pd.Series) -> str:
    low, high = share_interval(shares)
    return f"{shares.mean():.0%} ({100 * low:.0f}\N{EN DASH}{100 * high:.0f})"
