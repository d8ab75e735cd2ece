"""The metrics of docs/metrics.md, on frames of generations and of rounds.

A run's summary and a report both come from here. A rate with nothing to divide by is None.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from specdec.analysis.latency import is_under_load, load_summary
from specdec.analysis.speedups import count_prompts, over_plain, with_timed_groups
from specdec.analysis.statistics import clustered_share_interval, share_interval
from specdec.store.kinds import migrate_generation
from specdec.text.loops import ends_in_loop

Records = Sequence[Mapping[str, Any]]

CUT_OFF = ("max_tokens", "context")  # reasons to finish

ROUND_FIELDS = ["prompt_id", "turn", "round", "width", "drafted", "rows", "accepted", "emitted"]
GRAMMAR_NOTES = ["forced", "forbidden"]
OUTPUT = ["prompt_id", "turn"]


def summarise(generations: Records, rounds: Records, batch_size: int = 1) -> dict[str, Any]:
    """A run's summary, from the lines of generations.jsonl and the rows of rounds.parquet."""
    r = pd.DataFrame(rounds, columns=[*ROUND_FIELDS, *GRAMMAR_NOTES, "departure", "static"])
    g = generation_frame(generations, r, batch_size, outputs=False)
    forks = (
        {"prompt_id": line["prompt_id"], "turn": line["turn"], **line["divergence"]}
        for line in generations
        if line["divergence"]
    )
    return measure(g, over_plain(g)) | {
        **load_summary(g),
        **accuracy_summary(g),
        "departure": 0.0 if g.comparable.all() else departure(r),  # then no rule was asked
        "first_divergence": next(forks, None),
        "acceptance_by_position": acceptance_by_position(r),
        "width_zero_share": width_zero_share(r),
        **({"static_share": float(note(r, "static").mean())} if r.static.notna().any() else {}),
    }


def generation_frame(
    lines: Iterable[Mapping[str, Any]], rounds: pd.DataFrame, batch_size: int, outputs: bool = True
) -> pd.DataFrame:
    """One run's generations, with the counts that the metrics need.

    `outputs=False` leaves out their tokens and text.
    """
    rows = []
    for line in lines:
        row = migrate_generation(dict(line))
        content = {name: row.pop(name) for name in ("text", "tokens", "baseline_tokens")}
        content |= {"pieces": row.pop("pieces")} if "pieces" in row else {}
        tokens, plain = content["tokens"], content["baseline_tokens"]
        row |= {
            "new_tokens": len(tokens),
            "baseline_new_tokens": len(plain),
            "identical": float(tokens == plain) if row["comparable"] else np.nan,
            "looped": ends_in_loop(tokens),
        }
        rows.append(row | content if outputs else row)
    frame = with_timed_groups(pd.DataFrame(rows), batch_size)
    counts = output_counts(rounds).reindex(pd.MultiIndex.from_frame(frame[OUTPUT]), fill_value=0)
    return frame.assign(**{name: counts[name].to_numpy() for name in counts})


def output_counts(rounds: pd.DataFrame) -> pd.DataFrame:
    """Each output's rounds, the tokens that they emitted, and those that a grammar forced."""
    counts = rounds[[*OUTPUT, "emitted"]].assign(rounds=1, forced=note(rounds, "forced"))
    return counts.groupby(OUTPUT, observed=True).sum()


def note(rounds: pd.DataFrame, name: str) -> np.ndarray:
    """Each round's count of a grammar's note, such as `forced`. It is 0 without a grammar."""
    counts = rounds[name].astype(float).fillna(0) if name in rounds else np.zeros(len(rounds))
    return np.asarray(counts, int)


def measure(g: pd.DataFrame, speedup: Mapping[str, Any]) -> dict[str, Any]:
    """`speedup` is from `over_plain` or `over_method`."""
    return {
        "prompts": count_prompts(g),
        "outputs": len(g),
        **speedup,
        "tokens_per_round": tokens_per_round(g),
        "identical": _ratio(g.identical.sum(), g.identical.count()),
        "time_to_first_token": time_to_first_token(g),
        "baseline_time_to_first_token": time_to_first_token(g, "baseline_"),
        "cut_off": int(g.finish_reason.isin(CUT_OFF).sum()),
        "shared_cores": bool(g.shared_cores.any()),
        "looped": int(g.looped.sum()),
    }


def tokens_per_round(counts: pd.DataFrame) -> float | None:
    """Plain decoding gets forced tokens for nothing too, so they are left out."""
    return _ratio((counts.emitted - counts.forced).sum(), counts.rounds.sum())


def time_to_first_token(g: pd.DataFrame, arm: str = "") -> float:
    """Under load it counts from the request's arrival, and otherwise from its admission."""
    if is_under_load(g):
        return fmean([times[0] for times in g[f"{arm}token_seconds"] if len(times)] or [0])
    return fmean(g[f"{arm}first_token_seconds"])


def tree_nodes(rounds: pd.DataFrame) -> pd.Series:
    """The nodes of each round's draft if it branched, and 0 for a chain."""
    nodes = rounds.rows - 1 - note(rounds, "scratch")
    return nodes.where(nodes > rounds.drafted, 0)


def width_zero_share(rounds: pd.DataFrame) -> float | None:
    return _ratio((rounds.width == 0).sum(), len(rounds))


def departure(rounds: pd.DataFrame) -> float | None:
    """The mean total variation from the target's distribution, if the rule measured it in every
    round that had a draft. The other rounds ask no rule."""
    measured = rounds.departure[rounds.drafted > 0]
    if measured.empty or measured.isna().any():
        return None
    return _ratio(measured.sum(), rounds.emitted.sum())


def acceptance_by_position(rounds: pd.DataFrame) -> list[dict[str, Any]]:
    """Position i counts the rounds that drafted i tokens or more, and accepted the first i - 1."""
    return [
        {"position": position, "rounds": int(count), "acceptance": float(right / count)}
        for position, (count, right) in enumerate(zip(*acceptance_counts(rounds), strict=True), 1)
    ]


def acceptance_counts(rounds: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """For each position from 1: the rounds that tried it, and those that accepted it."""
    tried, right = _counts_by_cluster(rounds, np.zeros(len(rounds), int))
    return tried[0], right[0]


def acceptance_intervals(rounds: pd.DataFrame) -> np.ndarray:
    """(positions, 2): 95% intervals over conversations, since the rounds of one are alike."""
    tried, right = _counts_by_cluster(rounds, pd.factorize(rounds.prompt_id)[0])
    return np.reshape(list(map(clustered_share_interval, right.T, tried.T)), (-1, 2))


def _counts_by_cluster(rounds: pd.DataFrame, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each is (clusters, positions). A forced token has no position. A forbidden one is a miss."""
    right = np.asarray(rounds.accepted - note(rounds, "forced"), int)
    has_more = (rounds.drafted > rounds.accepted) | (note(rounds, "forbidden") > 0)
    # A round that ended its sequence on a draft token never tried the next position.
    tried = right + np.asarray(has_more & (rounds.emitted > rounds.accepted), int)

    def at_least(depths: np.ndarray) -> np.ndarray:
        counts = np.zeros((clusters.max(initial=0) + 1, tried.max(initial=0) + 1), int)
        np.add.at(counts, (clusters, depths), 1)
        return counts[:, ::-1].cumsum(axis=1)[:, ::-1][:, 1:]

    return at_least(tried), at_least(right)


def scores(g: pd.DataFrame) -> pd.DataFrame:
    """A row for each prompt that has an answer: the share of its outputs that matched, each way.

    Seeds and repeats of a prompt are no further evidence about other prompts.
    """
    scored = g.reindex(columns=["prompt_hash", "prompt_id", "correct", "baseline_correct"])
    scored = scored.dropna(subset="correct").astype({"correct": float, "baseline_correct": float})
    return scored.groupby(["prompt_hash", "prompt_id"], dropna=False).mean()


def accuracy_summary(g: pd.DataFrame) -> dict[str, Any]:
    if (found := scores(g)).empty:
        return {}
    return {
        "accuracy": float(found.correct.mean()),
        "accuracy_ci": share_interval(found.correct),
        "baseline_accuracy": float(found.baseline_correct.mean()),
    }


def question_rates(g: pd.DataFrame, arm: str) -> pd.Series:
    """Spec-Bench's speeds, by run and prompt: the tokens over the time, prefill included."""
    wall = g[f"{arm}prefill_seconds"] + g[f"{arm}decode_seconds"]
    sums = g.assign(wall=wall).groupby(["run", "prompt_id"])[[f"{arm}new_tokens", "wall"]].sum()
    return sums[f"{arm}new_tokens"] / sums.wall


def peers_definitions(g: pd.DataFrame) -> dict[str, float | None]:
    """The speed-up and the tokens a round as Spec-Bench and DFlash define them."""

    def time_a_token(arm: str) -> float:
        return (g[f"{arm}decode_seconds"] / g[f"{arm}new_tokens"]).mean()

    rate, plain_rate = (question_rates(g, arm).mean() for arm in ("", "baseline_"))
    return {
        "Spec-Bench speed-up": _ratio(rate, plain_rate),
        "Spec-Bench mean accepted": tokens_per_round(g),
        "DFlash speed-up": _ratio(time_a_token("baseline_"), time_a_token("")),
        "DFlash acceptance length": ((g.emitted - g.forced) / g.rounds).mean(),
    }


def _ratio(amount: float, per: float) -> float | None:
    return float(amount / per) if per else None
