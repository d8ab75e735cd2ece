"""The metrics of docs/metrics.md, from the rows of generations.jsonl and rounds.parquet."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Records = Sequence[Mapping[str, Any]]

RESAMPLES = 4000
CUT_OFF = ("max_tokens", "context")  # reasons to finish
LOOP_TOKENS, LOOP_REPEATS = 24, 3  # an output that ends in at least this much repetition loops


def summarise(generations: Records, rounds: Records) -> dict[str, Any]:
    """A rate with nothing to divide by is None."""
    totals = _totals_by_prompt(generations)
    emitted = sum(r["emitted"] for r in rounds)
    same = [g for g in generations if g.get("comparable", True)]
    return {
        "prompts": totals.shape[1],
        "outputs": len(generations),
        **rates(totals),
        "speedup_ci": ratio_interval(totals),
        "tokens_per_round": _ratio(emitted, len(rounds)),
        "identical": _ratio(sum(g["tokens"] == g["baseline_tokens"] for g in same), len(same)),
        "departure": _ratio(sum(r.get("departure") or 0 for r in rounds), emitted),
        "first_divergence": next(
            (
                {"prompt_id": g["prompt_id"], "turn": g["turn"], **g["divergence"]}
                for g in generations
                if g["divergence"]
            ),
            None,
        ),
        "time_to_first_token": fmean(g["first_token_seconds"] for g in generations),
        "baseline_time_to_first_token": fmean(
            g["baseline_first_token_seconds"] for g in generations
        ),
        "acceptance_by_position": acceptance_by_position(rounds),
        "width_zero_share": _ratio(sum(r["width"] == 0 for r in rounds), len(rounds)),
        "cut_off": sum(g["finish_reason"] in CUT_OFF for g in generations),
        "shared_cores": any(g.get("shared_cores") for g in generations),
        "looped": sum(ends_in_loop(g["tokens"]) for g in generations),
    }


def acceptance_by_position(rounds: Records) -> list[dict[str, Any]]:
    """Position i counts the rounds that drafted i tokens or more, and accepted the first i - 1."""
    columns = ([r[name] for r in rounds] for name in ("drafted", "emitted", "accepted"))
    return [
        {"position": position, "rounds": int(count), "acceptance": float(right / count)}
        for position, (count, right) in enumerate(zip(*acceptance_counts(*columns), strict=True), 1)
    ]


def acceptance_counts(
    drafted: ArrayLike, emitted: ArrayLike, accepted: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """For each position from 1: the rounds that tried it, and those that accepted it."""

    def at_least(depths: ArrayLike, length: int = 0) -> np.ndarray:
        return np.bincount(np.asarray(depths, int), minlength=length + 1)[::-1].cumsum()[::-1][1:]

    # A round that ended its sequence on a draft token never tried the next position.
    tried = at_least(np.minimum(drafted, emitted))
    return tried, at_least(accepted, len(tried))[: len(tried)]


def ends_in_loop(tokens: Sequence[int]) -> bool:
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        if tokens[-1] != tokens[-1 - period]:
            continue
        length = max(LOOP_TOKENS, LOOP_REPEATS * period)
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


def _totals_by_prompt(generations: Records) -> np.ndarray:
    """(4, prompts): tokens and seconds, then the baseline's. A conversation's turns are summed."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for g in generations:
        totals[g["prompt_id"]] += (
            max(0, len(g["tokens"]) - 1),  # the first token comes with the prefill
            g["decode_seconds"],
            max(0, len(g["baseline_tokens"]) - 1),
            g["baseline_decode_seconds"],
        )
    return np.array(list(totals.values())).T


def rates(totals: np.ndarray) -> dict[str, float | None]:
    """From (4, prompts): tokens and seconds, then the baseline's."""
    tokens, seconds, baseline_tokens, baseline_seconds = totals.sum(axis=1).tolist()
    rate, baseline_rate = _ratio(tokens, seconds), _ratio(baseline_tokens, baseline_seconds)
    return {
        "tokens_per_second": rate,
        "baseline_tokens_per_second": baseline_rate,
        "speedup": rate / baseline_rate if rate and baseline_rate else None,
    }


def ratio_interval(totals: np.ndarray) -> list[float] | None:
    """A paired 95% percentile bootstrap over prompts, of the speed-up in `rates`."""

    def speedup(prompts: np.ndarray, axis: int = -1) -> np.ndarray:
        tokens, seconds, baseline_tokens, baseline_seconds = (c[prompts].sum(axis) for c in totals)
        return (tokens / seconds) / (baseline_tokens / baseline_seconds)

    totals = np.ascontiguousarray(totals[:, totals.all(axis=0)])  # one token alone has no rate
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


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if per else None
