"""The metrics of docs/metrics.md, on frames of generations and of rounds.

A run's summary and a report both come from here. A rate with nothing to divide by is None.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from specdec.analysis.statistics import ratio_interval
from specdec.run_files import migrate_generation

Records = Sequence[Mapping[str, Any]]

CUT_OFF = ("max_tokens", "context")  # reasons to finish
LOOP_TOKENS, LOOP_REPEATS = 24, 3  # an output that ends in at least this much repetition loops
ROUND_FIELDS = ["prompt_id", "turn", "round", "width", "drafted", "rows", "accepted", "emitted"]


def summarise(generations: Records, rounds: Records) -> dict[str, Any]:
    """A run's summary, from the lines of generations.jsonl and the rows of rounds.parquet."""
    r = pd.DataFrame(rounds, columns=[*ROUND_FIELDS, "departure"])
    g = generation_frame(generations, r, outputs=False)
    forks = (
        {"prompt_id": line["prompt_id"], "turn": line["turn"], **line["divergence"]}
        for line in generations
        if line["divergence"]
    )
    return measure(g) | {
        "departure": departure(r),
        "first_divergence": next(forks, None),
        "acceptance_by_position": acceptance_by_position(r),
        "width_zero_share": width_zero_share(r),
    }


def generation_frame(
    lines: Iterable[Mapping[str, Any]], rounds: pd.DataFrame, outputs: bool = True
) -> pd.DataFrame:
    """One run's generations, with the counts that the metrics need.

    `outputs=False` leaves out their tokens and text.
    """
    rows = []
    for line in lines:
        row = migrate_generation(dict(line))
        own = {name: row.pop(name) for name in ("text", "tokens", "baseline_tokens")}
        tokens, plain = own["tokens"], own["baseline_tokens"]
        row |= {
            "new_tokens": len(tokens),
            "baseline_new_tokens": len(plain),
            "identical": float(tokens == plain) if row["comparable"] else np.nan,
            "looped": ends_in_loop(tokens),
        }
        rows.append(row | own if outputs else row)
    frame, turn = pd.DataFrame(rows), ["prompt_id", "turn"]
    totals = rounds.groupby(turn, observed=True).emitted.agg(["size", "sum"])
    counts = totals.reindex(pd.MultiIndex.from_frame(frame[turn]), fill_value=0)
    return frame.assign(rounds=counts["size"].to_numpy(), emitted=counts["sum"].to_numpy())


def measure(g: pd.DataFrame, baseline: pd.DataFrame | None = None) -> dict[str, Any]:
    """Against plain decoding in the same runs, or against the `baseline` method's generations."""
    totals = paired_totals(g, baseline)
    tokens, seconds, baseline_tokens, baseline_seconds = totals.sum(axis=1).tolist()
    rate, baseline_rate = _ratio(tokens, seconds), _ratio(baseline_tokens, baseline_seconds)
    return {
        "prompts": totals.shape[1],
        "outputs": len(g),
        "tokens_per_second": rate,
        "baseline_tokens_per_second": baseline_rate,
        "speedup": rate / baseline_rate if rate and baseline_rate else None,
        "speedup_ci": ratio_interval(totals),
        "tokens_per_round": tokens_per_round(g),
        "identical": _ratio(g.identical.sum(), g.identical.count()),
        "time_to_first_token": time_to_first_token(g),
        "baseline_time_to_first_token": time_to_first_token(g, "baseline_"),
        "cut_off": int(g.finish_reason.isin(CUT_OFF).sum()),
        "shared_cores": bool(g.shared_cores.any()),
        "looped": int(g.looped.sum()),
    }


def paired_totals(g: pd.DataFrame, baseline: pd.DataFrame | None = None) -> np.ndarray:
    """(4, conversations): tokens and seconds, then the baseline's."""
    own = _timed(g)
    other = _timed(g, "baseline_") if baseline is None else _timed(baseline)
    return np.asfortranarray(np.vstack([own.to_numpy().T, other.loc[own.index].to_numpy().T]))


def tokens_per_round(g: pd.DataFrame) -> float | None:
    return _ratio(g.emitted.sum(), g.rounds.sum())


def time_to_first_token(g: pd.DataFrame, arm: str = "") -> float:
    return fmean(g[f"{arm}first_token_seconds"])


def width_zero_share(rounds: pd.DataFrame) -> float | None:
    return _ratio((rounds.width == 0).sum(), len(rounds))


def departure(rounds: pd.DataFrame) -> float | None:
    """Only a lossy rule's rounds have one."""
    return _ratio(sum(rounds.departure.dropna()), rounds.emitted.sum())


def acceptance_by_position(rounds: pd.DataFrame) -> list[dict[str, Any]]:
    """Position i counts the rounds that drafted i tokens or more, and accepted the first i - 1."""
    return [
        {"position": position, "rounds": int(count), "acceptance": float(right / count)}
        for position, (count, right) in enumerate(zip(*acceptance_counts(rounds), strict=True), 1)
    ]


def acceptance_counts(rounds: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """For each position from 1: the rounds that tried it, and those that accepted it."""

    def at_least(depths: ArrayLike, length: int = 0) -> np.ndarray:
        return np.bincount(np.asarray(depths, int), minlength=length + 1)[::-1].cumsum()[::-1][1:]

    # A round that ended its sequence on a draft token never tried the next position.
    tried = at_least(np.minimum(rounds.drafted, rounds.emitted))
    return tried, at_least(rounds.accepted, len(tried))[: len(tried)]


def ends_in_loop(tokens: Sequence[int]) -> bool:
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        if tokens[-1] != tokens[-1 - period]:
            continue
        length = max(LOOP_TOKENS, LOOP_REPEATS * period)
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


def peers_definitions(g: pd.DataFrame) -> dict[str, float | None]:
    """The speed-up and the tokens a round as Spec-Bench and DFlash define them."""

    def question_rate(arm: str) -> float:
        wall = g[f"{arm}prefill_seconds"] + g[f"{arm}decode_seconds"]
        sums = g.assign(wall=wall).groupby(["run", "prompt_id"])[[f"{arm}new_tokens", "wall"]].sum()
        return (sums[f"{arm}new_tokens"] / sums.wall).mean()

    def time_a_token(arm: str) -> float:
        return (g[f"{arm}decode_seconds"] / g[f"{arm}new_tokens"]).mean()

    return {
        "Spec-Bench speed-up": _ratio(question_rate(""), question_rate("baseline_")),
        "Spec-Bench mean accepted": tokens_per_round(g),
        "DFlash speed-up": _ratio(time_a_token("baseline_"), time_a_token("")),
        "DFlash acceptance length": (g.emitted / g.rounds).mean(),
    }


def _timed(g: pd.DataFrame, arm: str = "") -> pd.DataFrame:
    """Timed tokens and seconds. A conversation's turns, repeats and seeds stay together."""
    tokens = (g[f"{arm}new_tokens"] - 1).clip(lower=0)  # the first comes with the prefill
    timed = pd.DataFrame({"tokens": tokens, "seconds": g[f"{arm}decode_seconds"]})
    conversation = [g[name] for name in ("prompt_hash", "prompt_id") if name in g]
    return timed.groupby(conversation, sort=False).sum()


def _ratio(amount: float, per: float) -> float | None:
    return float(amount / per) if per else None
