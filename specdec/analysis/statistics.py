"""The figures of one method on some prompts, pooled over its repeats and seeds."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from specdec.analysis.metrics import CUT_OFF, rates, ratio_interval


def measure(generations: pd.DataFrame, baseline: pd.DataFrame | None = None) -> dict[str, Any]:
    """Against plain decoding in the same runs, or against the `baseline` method's generations."""
    g, own = generations, _by_conversation(generations)
    other = _by_conversation(g, "baseline_") if baseline is None else _by_conversation(baseline)
    totals = np.vstack([own.to_numpy().T, other.loc[own.index].to_numpy().T])  # (4, conversations)
    low, high = ratio_interval(totals) or (np.nan, np.nan)
    if (timed := totals.all(axis=0)).sum() < 2:
        low = high = np.nan
    return {
        "conversations": len(own),
        "outputs": len(g),
        **{name: np.nan if rate is None else rate for name, rate in rates(totals).items()},
        "speedup_low": low,
        "speedup_high": high,
        "p": _signed_rank_test(totals[:, timed]),
        "tokens_per_round": _ratio(g.emitted.sum(), g.rounds.sum()),
        "identical": g.identical.mean(),
        "cut_off": g.finish_reason.isin(CUT_OFF).sum(),
        "looped": g.looped.sum(),
    }


def adjust(p: pd.Series) -> pd.Series:
    """For testing many rows at once, by Benjamini and Hochberg's method."""
    tested = p.dropna()
    adjusted = stats.false_discovery_control(tested) if len(tested) else []
    return pd.Series(adjusted, tested.index, dtype=float).reindex(p.index)


def peers_definitions(g: pd.DataFrame) -> dict[str, float]:
    """The speed-up and the tokens a round as Spec-Bench and DFlash define them."""

    def question_rate(arm: str) -> float:
        wall = g[f"{arm}prefill_seconds"] + g[f"{arm}decode_seconds"]
        sums = g.assign(wall=wall).groupby(["run", "prompt_id"])[[f"{arm}new_tokens", "wall"]].sum()
        return (sums[f"{arm}new_tokens"] / sums.wall).mean()

    def time_a_token(arm: str) -> float:
        return (g[f"{arm}decode_seconds"] / g[f"{arm}new_tokens"]).mean()

    return {
        "Spec-Bench speed-up": _ratio(question_rate(""), question_rate("baseline_")),
        "Spec-Bench mean accepted": _ratio(g.emitted.sum(), g.rounds.sum()),
        "DFlash speed-up": _ratio(time_a_token("baseline_"), time_a_token("")),
        "DFlash acceptance length": (g.emitted / g.rounds).mean(),
    }


def _by_conversation(g: pd.DataFrame, arm: str = "") -> pd.DataFrame:
    """Timed tokens and seconds. A conversation's turns, repeats and seeds stay together."""
    tokens = (g[f"{arm}new_tokens"] - 1).clip(lower=0)  # the first comes with the prefill
    timed = pd.DataFrame({"tokens": tokens, "seconds": g[f"{arm}decode_seconds"]})
    return timed.groupby([g.prompt_hash, g.prompt_id], sort=False).sum()


def _signed_rank_test(totals: np.ndarray) -> float:
    """Wilcoxon's, two-sided, on the logarithms of the conversations' ratios."""
    tokens, seconds, other_tokens, other_seconds = totals
    gains = np.log(tokens / seconds) - np.log(other_tokens / other_seconds)
    gains = gains[gains != 0]
    if len(gains) < 2:
        return np.nan
    return float(stats.wilcoxon(gains, method="exact" if len(gains) <= 50 else "asymptotic").pvalue)


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else np.nan
