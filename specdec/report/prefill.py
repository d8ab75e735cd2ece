"""Spec-Bench's own table: the speed-up of each task, with the prefill on the clock."""

import numpy as np
import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.metrics import question_rates
from specdec.analysis.speedups import ARMS
from specdec.analysis.statistics import infer_ratio
from specdec.report.markup import Table
from specdec.report.results import ALL
from specdec.report.tables import with_interval

CAPTION = (
    "Speed-up as Spec-Bench defines it, with its paired 95% interval: the mean of the questions' "
    "tokens a second, prefill included, over plain decoding's."
)


def prefill_table(methods: list[Method]) -> Table | None:
    """Spec-Bench times one request at a time. With one task, `definitions` has the figure."""
    alone = [m for m in methods if not m.is_batched and "load.rate" not in m.settings]
    if not alone or len(tasks := list(alone[0].tasks)) < 2:
        return None
    rows = [
        [m.label, *(with_interval(with_prefill(g)) for g in [*m.tasks.values(), m.generations])]
        for m in alone
    ]
    notes = ["Batched methods, and those under load, are left out."] * (len(alone) < len(methods))
    return Table("with_prefill", CAPTION, ["Method", *tasks, ALL], rows, notes=notes)


def with_prefill(g: pd.DataFrame) -> pd.Series:
    """The speed-up and its interval. A question's repeats are one unit."""
    rates = [question_rates(g, arm).groupby("prompt_id").agg(["sum", "size"]) for arm in ARMS]
    ours, plain = (frame["sum"].sum() for frame in rates)
    found = infer_ratio(np.hstack(rates).T)
    low, high = (found.low, found.high) if found else (np.nan, np.nan)
    speedup = ours / plain if plain else np.nan
    return pd.Series({"speedup": speedup, "speedup_low": low, "speedup_high": high})
