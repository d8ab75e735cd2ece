"""The tables of a report."""

from collections.abc import Callable, Collection, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.metrics import (
    acceptance_counts,
    departure,
    measure,
    peers_definitions,
    time_to_first_token,
    width_zero_share,
)
from specdec.analysis.speedups import over_arm, over_method, over_plain
from specdec.analysis.statistics import MIN_UNITS, adjust
from specdec.errors import SpecdecError
from specdec.report.markup import Table
from specdec.report.tables import UNDER_LOAD, number

ALL = "All"
MAX_POSITIONS, MAX_PAIRS = 8, 15
COLUMNS = (  # of results.csv
    *("conversations", "outputs", "tokens_per_second", "baseline_tokens_per_second"),
    *("speedup", "speedup_low", "speedup_high", "p", "tokens_per_round", "identical"),
    *("cut_off", "looped", "timed_units"),
)


def find_results(methods: list[Method], baseline: Method | None) -> pd.DataFrame:
    """A row for each method and task, and one for each method over all its tasks."""
    rows = []
    for method in methods:
        if len(method.tasks) > 1:
            for task in method.tasks:
                result = _result(method, baseline, task)
                rows.append({"method": method.label, "task": task, "pooled": False} | result)
        whole = _result(method, baseline, None)
        task = ALL if len(method.tasks) > 1 else next(iter(method.tasks)) or ALL
        rows.append({"method": method.label, "task": task, "pooled": True} | whole)
    results = pd.DataFrame(rows)
    return results.assign(adjusted_p=adjust(results.p))


def _result(method: Method, baseline: Method | None, task: str | None) -> dict[str, Any]:
    def part(whole: Method) -> pd.DataFrame:
        return whole.generations if task is None else whole.tasks[task]

    if baseline is None:
        speedup = over_plain(part(method))
    elif method.took_turns_with(baseline):
        speedup = over_arm(part(method), part(baseline))
    else:
        same_plain = method.plain_settings == baseline.plain_settings
        speedup = over_method(part(method), part(baseline), same_plain)
    found = measure(part(method), speedup)
    found["speedup_low"], found["speedup_high"] = found["speedup_ci"] or (None, None)
    found |= {"conversations": found["prompts"], "p": found["speedup_p"]}
    return {name: np.nan if found[name] is None else found[name] for name in COLUMNS}


def run_tables(
    methods: list[Method], results: pd.DataFrame, baseline: Method | None, seen: Collection[str]
) -> list[Table]:
    if unknown := set(seen) - set(results.task):
        tasks = ", ".join(results.task.unique())
        raise SpecdecError(f"report.seen names no task {min(unknown)!r}. Choose from: {tasks}.")
    results = results.assign(task=[f"{task}†" if task in seen else task for task in results.task])
    against = "plain decoding" if baseline is None else baseline.label
    marks = ["† resembles a drafter's training data."] if seen else []
    how = _how_compared(methods, results, baseline)
    return [
        _by_task(
            "speedup",
            f"Speed-up over {against}, with its paired 95% interval.",
            results,
            _speedup,
            [_setting(methods), *marks, *how, *_warnings(methods)],
        ),
        _by_task(
            "tokens_per_round",
            "Tokens a round, and the outputs that are identical to plain decoding's.",
            results,
            lambda r: f"{number(r.tokens_per_round)} ({_identical(r)})",
            marks,
        ),
        overview_table(methods, results[results.pooled], baseline),
        _tests(results, against, [*marks, *how]),
        acceptance_table({method.label: method.rounds for method in methods}),
        _definitions(methods),
    ]


def _by_task(
    name: str, caption: str, results: pd.DataFrame, cell: Callable[[Any], str], notes: list[str]
) -> Table:
    cells = {(r.method, r.task, r.pooled): cell(r) for r in results.itertuples()}
    columns = list(dict.fromkeys(key[1:] for key in cells))
    rows = [[m, *(cells[m, *column] for column in columns)] for m in results.method.unique()]
    return Table(name, caption, ["Method", *(str(task) for task, _ in columns)], rows, notes=notes)


def overview_table(methods: list[Method], pooled: pd.DataFrame, baseline: Method | None) -> Table:
    against = "plain decoding" if baseline is None else baseline.label
    header = ["Method", "Runs", "Tokens/s", "Baseline", "Speed-up", "Tokens/round", "Identical"]
    header += ["Width 0", "Cut off", "Looped", "First token, s"]
    rows = [
        [
            method.label,
            str(len(method.runs)),
            number(r.tokens_per_second, ".1f"),
            number(r.baseline_tokens_per_second, ".1f"),
            _speedup(r),
            number(r.tokens_per_round),
            _identical(r),
            number(width_zero_share(method.rounds), ".0%"),
            f"{r.cut_off}/{r.outputs}",
            f"{r.looped}/{r.outputs}",
            number(time_to_first_token(method.generations)),
        ]
        for method, r in zip(methods, pooled.itertuples(), strict=True)
    ]
    notes = _how_compared(methods, pooled, baseline) + [
        f"{m.label}: each token's distribution is {departure(m.rounds):.3f} from the target's "
        "in total variation."
        for m in methods
        if "departure" in m.rounds and departure(m.rounds) is not None
    ]
    return Table(
        "overview", f"Each method over all its prompts, against {against}.", header, rows, 1, notes
    )


def _tests(results: pd.DataFrame, against: str, notes: list[str]) -> Table:
    header = ["Method", "Task", "Conversations", "Units", "Ratio", "p", "Adjusted p"]
    rows = [
        [str(r.method), str(r.task), str(r.conversations), str(r.timed_units), _speedup(r)]
        + [number(p, ".2g") for p in (r.p, r.adjusted_p)]
        for r in results.itertuples()
    ]
    caption = f"Paired ratios against {against}, and the t test of each over its timed units."
    note = "The adjustment is Benjamini and Hochberg's, over all the rows."
    return Table("significance", caption, header, rows, 2, [note, *notes])


def pairs_table(methods: list[Method]) -> Table | None:
    """Every two arms of a run. Of many, each against the first."""
    pairs = [(b, a) for a, b in combinations(methods, 2) if a.took_turns_with(b)]
    if len(pairs) > MAX_PAIRS:
        later = {method.label for method, _ in pairs}
        pairs = [(method, other) for method, other in pairs if other.label not in later]
    if not pairs:
        return None
    found = pd.DataFrame([_result(method, other, None) for method, other in pairs])
    rows = [
        [method.label, other.label, str(r.timed_units), _speedup(r), number(p, ".2g")]
        for (method, other), r, p in zip(pairs, found.itertuples(), adjust(found.p), strict=True)
    ]
    caption = (
        "Arms that took turns: the ratio of their tokens a second, with its paired 95% interval."
    )
    return Table("pairs", caption, ["Method", "Against", "Units", "Ratio", "Adjusted p"], rows, 2)


def acceptance_table(rounds: Mapping[str, pd.DataFrame], name: str = "acceptance") -> Table:
    """From each method's rounds, by its label."""
    counts = [acceptance_counts(method_rounds) for method_rounds in rounds.values()]
    depth = min(MAX_POSITIONS, max(len(tried) for tried, _ in counts))
    rows = []
    for label, (tried, right) in zip(rounds, counts, strict=True):
        cells = [f"{hits / n:.2f} ({n:,})" for n, hits in zip(tried, right, strict=True)]
        rows.append([label, *(cells + ["-"] * depth)[:depth]])
    caption = "Acceptance at each position of a draft, and the rounds that reached it."
    note = "A gate picks the easy positions, so compare drafters only at a fixed width."
    return Table(name, caption, ["Method", *map(str, range(1, depth + 1))], rows, 1, [note])


def _definitions(methods: list[Method]) -> Table:
    found = [peers_definitions(method.generations) for method in methods]
    rows = [
        [m.label, *map(number, figures.values())] for m, figures in zip(methods, found, strict=True)
    ]
    caption = "Against plain decoding, as Spec-Bench and DFlash define their figures."
    return Table("definitions", caption, ["Method", *found[0]], rows)


def _setting(methods: list[Method]) -> str:
    """What all the methods share."""
    first = methods[0].first
    shared = [
        f"{key.rpartition('.')[2]}={methods[0].settings[key]}"
        for key in (
            "weights",
            "kernels",
            "threads",
            "batch_size",
            "max_tokens",
            "sampling.temperature",
        )
        if key in methods[0].settings and len({m.settings.get(key) for m in methods}) == 1
    ]
    return f"{Path(first.get('model', '')).name} on {first.hardware}; {', '.join(shared)}."


def _how_compared(
    methods: list[Method], results: pd.DataFrame, baseline: Method | None
) -> list[str]:
    """What a ratio is of, and why one has no interval."""
    notes = []
    if (results.timed_units < MIN_UNITS).any():
        notes.append(f"An interval needs {MIN_UNITS} conversations, or groups of batches.")
    if any("load.rate" in method.settings for method in methods):
        notes.append(UNDER_LOAD)
    if baseline and (apart := [m for m in methods if not m.took_turns_with(baseline)]):
        notes.append("A ratio is of the two speed-ups, each over its own plain decoding.")
        if unlike := [m.label for m in apart if m.plain_settings != baseline.plain_settings]:
            notes.append(
                "Where plain decoding differs too, it is of tokens a second, and has no interval, "
                f"since nothing measured the machine's drift: {'; '.join(unlike)}."
            )
    return notes


def _warnings(methods: list[Method]) -> list[str]:
    crowded = [method.label for method in methods if method.generations.shared_cores.any()]
    return [f"Timed while another job shared the cores: {'; '.join(crowded)}."] if crowded else []


def _speedup(r: Any) -> str:
    interval = (
        "" if pd.isna(r.speedup_low) else f" ({r.speedup_low:.2f}\N{EN DASH}{r.speedup_high:.2f})"
    )
    return number(r.speedup) + interval


def _identical(r: Any) -> str:
    return "-" if pd.isna(r.identical) else f"{round(r.identical * r.outputs)}/{r.outputs}"
