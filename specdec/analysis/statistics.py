"""Intervals and tests for a ratio of rates, and for a share.

`totals` is (2 * arms, units): each arm's tokens and seconds, in units that share no noise.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse, special, stats

MIN_UNITS = 4  # on real prompts, an interval from fewer can cover under 90%
NO_SPREAD = 1e-12  # a log ratio that varies less shows only rounding
# Half-widths of an interval on a log ratio. One within TIE that holds 1 settles that there is no
# difference to speak of. One beyond VAGUE, whose ends are a factor of 2 apart, settles nothing.
TIE, VAGUE = np.log(1.05), np.log(2) / 2
GROWTHS = np.geomspace(1.02, 1e4, 400)  # the factors by which the sample might grow


class Inference(NamedTuple):
    """A 95% interval, and the two-sided p for a ratio of 1. p < 0.05 exactly when 1 is outside."""

    low: float
    high: float
    p: float
    growth: float | None = None  # by which the sample must grow to settle it, if it is not settled


def infer_ratio(totals: np.ndarray, powers: ArrayLike = (1, -1)) -> Inference | None:
    """Infers the product of the arms' pooled rates, each to its power. By default, first / second.

    A t interval on its logarithm, with the jackknife's standard error. None if the units are too
    few to estimate one.
    """
    if totals.all(axis=0).sum() < MIN_UNITS:  # an output of one token has no rate
        return None

    def log_ratio(sums: np.ndarray) -> np.ndarray:
        return np.asarray(powers) @ np.log(sums[::2] / sums[1::2])

    totals = totals[:, totals.any(axis=0)]
    sums = totals.sum(axis=1, keepdims=True)
    error = np.sqrt((totals.shape[1] - 1) * log_ratio(sums - totals).var())
    if not error > NO_SPREAD:
        return None
    # A long unit outweighs short ones, so the error rests on fewer than their number. This is
    # Satterthwaite's count, from each unit's share of the time.
    weights = (totals / sums)[1::2].sum(axis=0) ** 2
    freedom = max(1.0, weights.sum() ** 2 / (weights**2).sum() - 1)
    centre, half_width = log_ratio(sums).item(), error * special.stdtrit(freedom, 0.975)
    low, high = np.exp([centre - half_width, centre + half_width]).tolist()
    p = float(2 * special.stdtr(freedom, -abs(centre) / error))
    is_settled = half_width <= max(TIE, min(abs(centre), VAGUE))
    return Inference(low, high, p, None if is_settled else _growth(centre, error, freedom))


def _growth(centre: float, error: float, freedom: float) -> float:
    """How many times the units would settle a ratio, if it and its spread are as measured.

    That is to leave 1 out four times in five, or else to hold the ratio within TIE.
    """
    errors, freedoms = error / np.sqrt(GROWTHS), (freedom + 1) * GROWTHS - 1
    half_widths, luck = (errors * special.stdtrit(freedoms, level) for level in (0.975, 0.8))
    settles = (half_widths <= TIE) | ((half_widths + luck <= abs(centre)) & (half_widths <= VAGUE))
    return float(GROWTHS[settles].min(initial=GROWTHS[-1]))


def either(one: Inference | None, other: Inference | None) -> Inference | None:
    """A conservative union of two inferences: it covers both estimates and all between them."""
    if one is None or other is None:
        return None
    agree = (one.low * one.high > 1) == (other.low * other.high > 1)  # on the side of 1
    p = max(one.p, other.p) if agree else 1.0
    return Inference(min(one.low, other.low), max(one.high, other.high), p)


def share_interval(shares: pd.Series) -> list[float]:
    """Clopper and Pearson's, which covers at least 95% however few the prompts are."""
    return _beta_interval(shares.sum(), (1 - shares).sum())


def clustered_share_interval(right: np.ndarray, tried: np.ndarray) -> list[float]:
    """Of right.sum() / tried.sum(), where the trials within a cluster are alike.

    It is Korn and Graubard's: Clopper and Pearson's on as many independent trials as would spread
    as much. With too few clusters it is NaN.
    """
    clusters, trials = np.count_nonzero(tried), tried.sum()
    if clusters < MIN_UNITS:
        return [np.nan, np.nan]
    share = right.sum() / trials
    variance = clusters / (clusters - 1) * ((right - share * tried) ** 2).sum() / trials**2
    worth = min(trials, share * (1 - share) / variance) if variance else trials
    worth *= (special.stdtrit(trials - 1, 0.975) / special.stdtrit(clusters - 1, 0.975)) ** 2
    return _beta_interval(share * worth, (1 - share) * worth)


def _beta_interval(right: float, wrong: float) -> list[float]:
    low = stats.beta.ppf(0.025, right, wrong + 1) if right else 0
    high = stats.beta.ppf(0.975, right + 1, wrong) if wrong else 1
    return [float(low), float(high)]


def linked(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Each row's connected component, where rows that share a `first` or `second` label join."""
    rows, columns = np.asarray(first), np.asarray(second) + np.max(first) + 1
    size = columns.max() + 1
    graph = sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
    return sparse.csgraph.connected_components(graph, directed=False)[1][rows]


def adjust(p: pd.Series) -> pd.Series:
    """For testing many rows at once, by Benjamini and Hochberg's method."""
    tested = p.dropna()
    adjusted = stats.false_discovery_control(tested) if len(tested) else []
    return pd.Series(adjusted, tested.index, dtype=float).reindex(p.index)
