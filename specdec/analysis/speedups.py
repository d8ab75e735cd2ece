"""Speed-ups and their intervals, from frames of generations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from specdec.analysis.latency import is_under_load
from specdec.analysis.statistics import Inference, either, infer_ratio, linked

ARMS = ("", "baseline_")
BATCHES_IN_A_GROUP = 4  # they are timed together. Runs that lack `timed_group` had 4 too


def unit_size(widest_batch: int, is_loaded: bool = False) -> int:
    """The conversations in a timed unit. A batch or a load needs a queue to refill from."""
    return BATCHES_IN_A_GROUP * widest_batch if widest_batch > 1 or is_loaded else 1


def with_timed_groups(g: pd.DataFrame, batch_size: int) -> pd.DataFrame:
    """Fills in `timed_group` for one run's generations, from their order if it was not recorded."""
    by_order = pd.Series(pd.factorize(g.prompt_id)[0] // unit_size(batch_size), g.index)
    return g.assign(timed_group=g.get("timed_group", by_order).fillna(by_order).astype(int))


def over_plain(g: pd.DataFrame) -> dict[str, Any]:
    """Against the plain decoding that took turns with it."""
    totals = timed_totals([g])
    rate, plain = _rates(totals)
    return _figures(g, totals, rate, plain, _ratio(rate, plain), infer_ratio(totals))


def over_arm(g: pd.DataFrame, other: pd.DataFrame) -> dict[str, Any]:
    """Against another method that took turns with it."""
    totals = timed_totals([g, other])
    rate, _, other_rate, _ = _rates(totals)
    found = infer_ratio(totals, (1, 0, -1, 0))
    return _figures(g, totals, rate, other_rate, _ratio(rate, other_rate), found)


def over_method(g: pd.DataFrame, other: pd.DataFrame, same_plain: bool) -> dict[str, Any]:
    """Against another method, which may have been timed while the machine was slower or faster.

    With the `same_plain` decoding in both, that measures the drift, and the ratio is of their
    speed-ups. Drafting may feel a drift less than plain decoding does, so the interval spans the
    ratio with and without that correction. With nothing to measure the drift, there is none.
    """
    totals = timed_totals([g, other])
    rate, plain, other_rate, other_plain = _rates(totals)
    if not same_plain:
        return _figures(g, totals, rate, other_rate, _ratio(rate, other_rate), None)
    ratio = _ratio(_ratio(rate, plain), _ratio(other_rate, other_plain))
    found = either(infer_ratio(totals, (1, -1, -1, 1)), infer_ratio(totals, (1, 0, -1, 0)))
    return _figures(g, totals, rate, other_rate, ratio, found)


def timed_totals(frames: Sequence[pd.DataFrame]) -> np.ndarray:
    """(4 * frames, units): each frame's tokens and seconds, then its plain decoding's.

    A unit holds all that shares a conversation, as its turns and repeats do, or was timed together.
    """
    keys = pd.concat(
        g.reindex(columns=["run", "timed_group", "prompt_hash", "prompt_id"]) for g in frames
    )
    conversations, groups = (
        keys.groupby(names, sort=False, dropna=False).ngroup()
        for names in (["prompt_hash", "prompt_id"], ["run", "timed_group"])
    )
    units, totals = linked(conversations, groups), []
    ends = np.cumsum([len(g) for g in frames])
    for g, frame_units in zip(frames, np.split(units, ends[:-1]), strict=True):
        for arm in ARMS:
            for amounts in timed_amounts(g, arm):
                totals.append(np.bincount(frame_units, amounts, units.max() + 1))
    return np.array(totals)


def timed_amounts(g: pd.DataFrame, arm: str) -> tuple[pd.Series, pd.Series]:
    """Each output's tokens and seconds.

    Under load they are the client's, from its arrival. The engine's own time for a token would
    flatter a slow arm, which gathers larger batches.
    """
    if is_under_load(g):
        ends = g[f"{arm}token_seconds"].map(lambda times: max(times, default=0.0))
        return g[f"{arm}new_tokens"], ends
    # The first token comes with the prefill.
    return (g[f"{arm}new_tokens"] - 1).clip(lower=0), g[f"{arm}decode_seconds"]


def count_prompts(g: pd.DataFrame) -> int:
    return len(g.filter(["prompt_hash", "prompt_id"]).drop_duplicates())


def _rates(totals: np.ndarray) -> list[float | None]:
    return [_ratio(*arm) for arm in totals.sum(axis=1).reshape(-1, 2).tolist()]


def _figures(
    g: pd.DataFrame,
    totals: np.ndarray,
    rate: float | None,
    baseline_rate: float | None,
    speedup: float | None,
    found: Inference | None,
) -> dict[str, Any]:
    growth = found and found.growth
    return {
        "tokens_per_second": rate,
        "baseline_tokens_per_second": baseline_rate,
        "speedup": speedup,
        "speedup_ci": found and [found.low, found.high],
        "speedup_p": found and found.p,
        "timed_units": int(totals.all(axis=0).sum()),
        "prompts_needed": growth and math.ceil(growth * count_prompts(g)),
    }


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount and per else None
