"""The sentences under a report's tables."""

from collections.abc import Sequence

import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.names import details
from specdec.analysis.statistics import MIN_UNITS
from specdec.report.tables import UNDER_LOAD, too_few_units

SHARED = ("weights", "kernels", "threads", "batch_size", "max_tokens", "sampling.temperature")
MAX_DESCRIBED = 16  # methods


def setting(methods: Sequence[Method]) -> list[str]:
    """What all the methods share, and then the details that their names leave out."""
    first = methods[0]
    models = " and ".join(dict.fromkeys(method.settings["model"] for method in methods))
    shared = [
        f"{key.rpartition('.')[2]}={first.settings[key]}"
        for key in SHARED
        if key in first.settings and len({method.settings.get(key) for method in methods}) == 1
    ]
    texts = details([method.settings for method in methods])
    described = dict.fromkeys(f"{m.name} = {text}" for m, text in zip(methods, texts, strict=True))
    setups = "; ".join(described) if len(described) <= MAX_DESCRIBED else "see results.csv"
    notes = [
        f"{models} on {first.first.hardware}; {', '.join(shared)}.",
        f"Set-ups: {setups}.",
    ]
    return notes + crowding(methods)


def crowding(methods: Sequence[Method]) -> list[str]:
    crowded = [method.label for method in methods if method.generations.shared_cores.any()]
    return [f"Timed while another job shared the cores: {'; '.join(crowded)}."] if crowded else []


def how_compared(
    methods: Sequence[Method], results: pd.DataFrame, baseline: Method | None
) -> list[str]:
    """What a ratio is of, why one has no interval, and what would settle those that are open."""
    notes = []
    too_few = set(results.method[results.timed_units < MIN_UNITS])
    if sizes := [m.unit_size for m in methods if m.label in too_few]:
        notes.append(too_few_units(max(sizes)))
    by_task = results.groupby(["pooled", "task"], sort=False)[["prompts_needed", "conversations"]]
    counts = [
        f"{r.prompts_needed:,.0f} {'in all' if r.pooled else f'for {r.task}'} "
        f"({r.conversations} ran)"
        for r in by_task.max().dropna().reset_index().itertuples()
    ]
    if counts:
        notes.append(f"Prompts needed to settle every interval, roughly: {', '.join(counts)}.")
    if any("load.rate" in method.settings for method in methods):
        notes.append(UNDER_LOAD)
    if baseline is None:
        return notes
    if not all(map(baseline.has_load_of, methods)):
        notes.append("A method under another load than the baseline's has no ratio.")
    if apart := [m for m in methods if baseline.has_load_of(m) and not m.took_turns_with(baseline)]:
        notes.append("A ratio is of the two speed-ups, each over its own plain decoding.")
    if unlike := [m.label for m in apart if m.plain_settings != baseline.plain_settings]:
        notes.append(
            "Where plain decoding differs too, it is of tokens a second, and has no interval, "
            f"since nothing measured the machine's drift: {'; '.join(unlike)}."
        )
    return notes
