"""Each method's figures, and the tables that are made of them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations
from math import comb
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
from specdec.analysis.statistics import adjust
from specdec.report.main_table import main_table
from specdec.report.markup import Table
from specdec.report.notes import how_compared, setting
from specdec.report.tables import UNDER_LOAD, number, with_interval

ALL = "All"
MAX_POSITIONS, MAX_PAIRS = 8, 15
COLUMNS = (  # results.csv has these
    *("conversations", "outputs", "tokens_per_second", "baseline_tokens_per_second"),
    *("speedup", "speedup_low", "speedup_high", "p", "tokens_per_round", "identical"),
    *("cut_off", "looped", "timed_units", "prompts_needed"),
)
NO_RATIO = dict.fromkeys(["speedup", "speedup_ci", "speedup_p", "prompts_needed"])


def find_results(methods: list[Method], baseline: Method | None) -> pd.DataFrame:
    """A row for each method and task, and one for each method over all its tasks."""
    rows = []
    for method in methods:
        if len(method.tasks) > 1:
            for task in method.tasks:
                result = result_of(method, baseline, task)
                rows.append({"method": method.label, "task": task, "pooled": False} | result)
        whole = result_of(method, baseline, None)
        task = ALL if len(method.tasks) > 1 else next(iter(method.tasks)) or ALL
        rows.append({"method": method.label, "task": task, "pooled": True} | whole)
    results = pd.DataFrame(rows)
    return results.assign(adjusted_p=adjust(results.p))


def result_of(method: Method, baseline: Method | None, task: str | None) -> dict[str, Any]:
    def part(whole: Method) -> pd.DataFrame:
        return whole.generations if task is None else whole.tasks[task]

    if baseline is None:
        speedup = over_plain(part(method))
    elif not method.has_load_of(baseline):
        speedup = over_arm(part(method), part(baseline)) | NO_RATIO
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
    methods: list[Method],
    plain: pd.DataFrame,
    results: pd.DataFrame,
    baseline: Method | None,
    seen: Collection[str],
) -> Iterator[Table]:
    """`results` are against the baseline, and `plain` against plain decoding."""
    plain, results = (
        frame.assign(task=[f"{task}†" if task in seen else task for task in frame.task])
        for frame in (plain, results)
    )
    marks = ["† resembles a drafter's training data."] if seen else []
    about, how = [*setting(methods), *marks], how_compared(methods, results, baseline)
    yield main_table(methods, plain, [*about, *how_compared(methods, plain, None)])
    what = "Speed-up over plain decoding" if baseline is None else f"Ratio to {baseline.label}"
    caption = f"{what}, with its paired 95% interval."
    yield _by_task("speedup", caption, results, with_interval, [*about, *how])
    yield _by_task(
        "tokens_per_round",
        "Tokens a round, and the outputs that are identical to plain decoding's.",
        results,
        lambda r: f"{number(r.tokens_per_round)} ({_identical(r)})",
        marks,
    )
    yield overview_table(methods, results[results.pooled], baseline)
    yield _tests(results, baseline, [*marks, *how])
    yield acceptance_table({method.label: method.rounds for method in methods})
    yield _definitions(methods)


def _by_task(
    name: str, caption: str, results: pd.DataFrame, cell: Callable[[Any], str], notes: list[str]
) -> Table:
    cells = {(r.method, r.task, r.pooled): cell(r) for r in results.itertuples()}
    columns = list(dict.fromkeys(key[1:] for key in cells))
    rows = [[m, *(cells[m, *column] for column in columns)] for m in results.method.unique()]
    return Table(name, caption, ["Method", *(str(task) for task, _ in columns)], rows, notes=notes)


def overview_table(methods: list[Method], pooled: pd.DataFrame, baseline: Method | None) -> Table:
    header = ["Method", "Runs", "Tokens/s", "Baseline", "Ratio" if baseline else "Speed-up"]
    header += ["Tokens/round", "Identical", "Width 0", "Cut off", "Looped", "First token, s"]
    rows = [
        [
            method.label,
            str(len(method.runs)),
            number(r.tokens_per_second, ".1f"),
            number(r.baseline_tokens_per_second, ".1f"),
            with_interval(r),
            number(r.tokens_per_round),
            _identical(r),
            number(width_zero_share(method.rounds), ".0%"),
            f"{r.cut_off}/{r.outputs}",
            f"{r.looped}/{r.outputs}",
            number(time_to_first_token(method.generations)),
        ]
        for method, r in zip(methods, pooled.itertuples(), strict=True)
    ]
    notes = how_compared(methods, pooled, baseline) + [
        f"{m.label}: each token's distribution is {departure(m.rounds):.3f} from the target's "
        "in total variation."
        for m in methods
        if "departure" in m.rounds and departure(m.rounds) is not None
    ]
    caption = f"Each method over all its prompts, against {_against(baseline)}."
    return Table("overview", caption, header, rows, 1, notes)


def _tests(results: pd.DataFrame, baseline: Method | None, notes: list[str]) -> Table:
    header = ["Method", "Task", "Conversations", "Units", "Ratio", "p", "Adjusted p"]
    rows = [
        [str(r.method), str(r.task), str(r.conversations), str(r.timed_units), with_interval(r)]
        + [number(p, ".2g") for p in (r.p, r.adjusted_p)]
        + [number(r.prompts_needed, ",.0f")]
        for r in results.itertuples()
    ]
    caption = (
        f"Paired ratios against {_against(baseline)}, and the t test of each over its timed units."
    )
    note = "The adjustment is Benjamini and Hochberg's, over all the rows."
    return Table("significance", caption, [*header, "Prompts needed"], rows, 2, [note, *notes])


def pairs_table(methods: list[Method]) -> Table | None:
    """Every two arms of a run that met the same load. Of many, each against the fastest."""
    arms = defaultdict(list)
    for method in (method for method in methods if method.jobs):
        arms[method.jobs, method.settings.get("load.rate")].append(method)
    pairs = []
    are_many = sum(comb(len(rivals), 2) for rivals in arms.values()) > MAX_PAIRS
    for rivals in (rivals for rivals in arms.values() if len(rivals) > 1):
        if are_many:
            best = max(rivals, key=lambda m: over_plain(m.generations)["tokens_per_second"] or 0)
            pairs += [(method, best) for method in rivals if method is not best]
        else:
            pairs += [(later, earlier) for earlier, later in combinations(rivals, 2)]
    if not pairs:
        return None
    ratios = pd.DataFrame([result_of(method, other, None) for method, other in pairs])
    rows = [
        [
            method.label,
            other.label,
            str(r.timed_units),
            with_interval(r),
            number(p, ".2g"),
            number(r.prompts_needed, ",.0f"),
        ]
        for (method, other), r, p in zip(pairs, ratios.itertuples(), adjust(ratios.p), strict=True)
    ]
    caption = (
        "Arms that took turns: the ratio of their tokens a second, with its paired 95% interval."
    )
    header = ["Method", "Against", "Units", "Ratio", "Adjusted p", "Prompts needed"]
    notes = [UNDER_LOAD] if any("load.rate" in method.settings for method, _ in pairs) else []
    return Table("pairs", caption, header, rows, 2, notes)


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
    """Those papers time one request at a time, and a batch's times are not a request's."""
    rows = []
    for method in methods:
        figures = peers_definitions(method.generations)
        timed = [name for name in figures if "speed-up" in name and method.is_batched]
        rows.append([method.label, *map(number, (figures | dict.fromkeys(timed)).values())])
    caption = "Against plain decoding, as Spec-Bench and DFlash define their figures."
    note = "They define no speed-up for a batch."
    notes = [note] if any(method.is_batched for method in methods) else []
    return Table("definitions", caption, ["Method", *figures], rows, notes=notes)


def _against(baseline: Method | None) -> str:
    return "plain decoding" if baseline is None else baseline.label


def _identical(r: Any) -> str:
    return "-" if pd.isna(r.identical) else f"{round(r.identical * r.outputs)}/{r.outputs}"
