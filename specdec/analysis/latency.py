"""What clients wait, under load. An output has its arrival, and the time to each token."""

from typing import Any

import numpy as np
import pandas as pd

TOGETHER = ["run", "timed_group", "turn"]  # outputs that are alike in these share a clock
PERCENTILES = {"median": 50, "p99": 99}


def latencies(g: pd.DataFrame, arm: str = "") -> dict[str, Any]:
    """Waits in seconds, and throughput in tokens a second. `arm` is "" or "baseline_"."""
    g = g[g[f"{arm}token_seconds"].map(len) > 0]
    times = list(g[f"{arm}token_seconds"])
    chunks = [np.unique(token_times, return_counts=True) for token_times in times]
    waits = np.concatenate([[], *(np.diff(ends) for ends, _ in chunks)])
    sizes = np.concatenate([np.zeros(0, int), *(counts[1:] for _, counts in chunks)])
    ends = g.assign(end=g.arrival_seconds + [token_times[-1] for token_times in times])
    spans = ends.reindex(columns=[*TOGETHER, "arrival_seconds", "end"]).groupby(
        TOGETHER, dropna=False
    )
    seconds = float((spans.end.max() - spans.arrival_seconds.min()).sum())
    return {
        "throughput": sum(map(len, times)) / seconds if seconds else None,
        "time_to_first_token": _percentiles([token_times[0] for token_times in times]),
        "time_between_tokens": _percentiles(np.repeat(waits / sizes, sizes)),
        "time_between_chunks": _percentiles(waits),
        "time_to_last_token": float(np.mean([token_times[-1] for token_times in times]))
        if times
        else None,
    }


def is_under_load(g: pd.DataFrame) -> bool:
    return "arrival_seconds" in g and bool(g.arrival_seconds.notna().all())


def load_summary(g: pd.DataFrame) -> dict[str, Any]:
    if not is_under_load(g):
        return {}
    return {"load": latencies(g), "baseline_load": latencies(g, "baseline_")}


def gains(g: pd.DataFrame) -> tuple[float, float]:
    """Over plain decoding: in throughput, and in the mean time to a whole answer."""
    drafted, plain = latencies(g), latencies(g, "baseline_")
    if drafted["throughput"] is None or plain["throughput"] is None:
        return np.nan, np.nan
    return (
        drafted["throughput"] / plain["throughput"],
        plain["time_to_last_token"] / drafted["time_to_last_token"],
    )


def _percentiles(values: Any) -> dict[str, float | None]:
    return {
        k: float(np.percentile(values, p)) if len(values) else None for k, p in PERCENTILES.items()
    }
