"""Who was fastest, by how much, and whether that lead is more than noise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.statistics import MIN_UNITS, TIE
from specdec.report.main_table import PLAIN, find_rivals
from specdec.report.results import result_of
from specdec.report.tables import too_few_units


@dataclass(frozen=True)
class Ratio:
    """A ratio with its 95% interval. What is not known is NaN."""

    value: float
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan
    prompts_needed: float = np.nan  # to settle it, if it is not settled

    @classmethod
    def of(cls, result: Any) -> "Ratio":
        names = "speedup", "speedup_low", "speedup_high", "p", "prompts_needed"
        return cls(*(float(result[name]) for name in names))

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low, self.p, self.prompts_needed)

    @property
    def finding(self) -> str:
        """Of a lead: "real", "tied" (within 5%), "open", or "untested" for want of an interval."""
        if np.isnan(self.low):
            return "untested"
        if self.low > 1:
            return "real"
        return "tied" if np.abs(np.log([self.low, self.high])).max() <= TIE else "open"


@dataclass(frozen=True)
class Entry:
    method: Method | None  # None is plain decoding
    speedup: Ratio
    competes: bool = True  # a lossy or synthetic method does not, beside a real one

    @property
    def name(self) -> str:
        return PLAIN if self.method is None else self.method.name

    @property
    def name_in_text(self) -> str:
        return self.name if self.method else self.name.lower()


@dataclass(frozen=True)
class Verdict:
    """Covers methods that share their plain decoding. No others' speed-ups can be compared."""

    group: str
    ranking: list[Entry]  # the fastest first
    winner: Entry
    leads: list[tuple[Entry, Ratio]]  # the winner's over each that competes, the runner-up first
    best: Method  # the winner, unless plain decoding won
    result: pd.Series  # its pooled figures

    @property
    def close(self) -> list[str]:
        """Those behind the runner-up that the winner cannot be told from."""
        return [e.name_in_text for e, lead in self.leads[1:] if lead.finding in ("tied", "open")]

    @property
    def why_untested(self) -> str:
        if self.result.timed_units >= MIN_UNITS:
            return "The times give no interval."
        return too_few_units(self.best.unit_size)


def find_verdicts(methods: Sequence[Method], over_plain: pd.DataFrame) -> list[Verdict]:
    """`over_plain` is from `find_results`. A method whose answers have one token has no speed."""
    pooled, groups = over_plain[over_plain.pooled].set_index("method"), defaultdict(list)
    for method in methods:
        if pd.notna(pooled.speedup[method.label]):
            groups[method.group].append(method)
    return [_verdict(group, members, pooled) for group, members in groups.items()]


def _verdict(group: str, methods: Sequence[Method], pooled: pd.DataFrame) -> Verdict:
    fair = set(find_rivals(methods))
    entries = [Entry(m, Ratio.of(pooled.loc[m.label]), i in fair) for i, m in enumerate(methods)]
    ranking = sorted([Entry(None, Ratio(1.0)), *entries], key=lambda entry: -entry.speedup.value)
    winner, *others = contest = [entry for entry in ranking if entry.competes]
    best = next(entry.method for entry in contest if entry.method)
    leads = [(other, _lead(winner, other)) for other in others]
    return Verdict(group, ranking, winner, leads, best, pooled.loc[best.label])


def _lead(winner: Entry, other: Entry) -> Ratio:
    if winner.method is None:
        return other.speedup.inverse
    if other.method is None:
        return winner.speedup
    return Ratio.of(result_of(winner.method, other.method, None))
