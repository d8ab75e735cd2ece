"""Intervals and tests. `totals` is (4, conversations): tokens and seconds, then the baseline's."""

import numpy as np
import pandas as pd
from scipy import stats

RESAMPLES = 4000


def timed_only(totals: np.ndarray) -> np.ndarray:
    """An output of one token has no rate."""
    return np.ascontiguousarray(totals[:, totals.all(axis=0)])


def ratio_interval(totals: np.ndarray) -> list[float] | None:
    """A paired 95% percentile bootstrap over prompts, of the speed-up."""

    def speedup(prompts: np.ndarray, axis: int = -1) -> np.ndarray:
        tokens, seconds, baseline_tokens, baseline_seconds = (c[prompts].sum(axis) for c in totals)
        return (tokens / seconds) / (baseline_tokens / baseline_seconds)

    totals = timed_only(totals)
    prompts = np.arange(totals.shape[1])
    if len(prompts) < 2:
        return [float(speedup(prompts))] * 2 if totals.size else None
    interval = stats.bootstrap(
        (prompts,),
        speedup,
        n_resamples=RESAMPLES,
        batch=max(1, 200_000 // len(prompts)),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return [float(interval.low), float(interval.high)]


def signed_rank_test(totals: np.ndarray) -> float:
    """Wilcoxon's, two-sided, on the logarithms of the conversations' ratios."""
    tokens, seconds, other_tokens, other_seconds = timed_only(totals)
    gains = np.log(tokens / seconds) - np.log(other_tokens / other_seconds)
    gains = gains[gains != 0]
    if len(gains) < 2:
        return np.nan
    return float(stats.wilcoxon(gains, method="exact" if len(gains) <= 50 else "asymptotic").pvalue)


def adjust(p: pd.Series) -> pd.Series:
    """For testing many rows at once, by Benjamini and Hochberg's method."""
    tested = p.dropna()
    adjusted = stats.false_discovery_control(tested) if len(tested) else []
    return pd.Series(adjusted, tested.index, dtype=float).reindex(p.index)
