"""Plain-text tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from tabulate import tabulate

from specdec.analysis.statistics import MIN_UNITS

UNDER_LOAD = "Under load, rates and speed-ups are a client's: from its arrival to its last token."


def format_summaries(summaries: Sequence[Mapping[str, Any]], unit_size: int = 1) -> str:
    """Plain decoding, then a row for each summary. They must share their baseline."""
    first = summaries[0]
    header = ["drafter", "gate", "tokens/s", "speed-up", "95% interval", "tokens/round"]
    header += ["identical", "width 0", "first token"]
    plain = ["plain", "", number(first["baseline_tokens_per_second"], ".1f"), "1.00x", "", "1.00"]
    plain += ["", "", f"{first['baseline_time_to_first_token']:.2f} s"]
    endings = {(summary["cut_off"], summary["looped"]) for summary in summaries}
    notes = [
        f"Of {s['outputs']} outputs{' with ' + str(s['drafter']) if len(endings) > 1 else ''}, "
        f"{s['cut_off']} reached the token limit and {s['looped']} ended in a loop."
        for s in summaries[: None if len(endings) > 1 else 1]
    ]
    if (units := first["timed_units"]) < MIN_UNITS:
        notes.append(f"{too_few_units(unit_size)} This run has {units}.")
    notes += [
        f"The speed-up of {s['drafter']} is not settled. That needs roughly {needed:,} prompts."
        for s in summaries
        if s["drafter"] and (needed := s.get("prompts_needed"))
    ]
    if first.get("costs", "measured") != "measured":
        notes.append(f"The gate's cost table is hypothetical ({first['costs']}). Times are real.")
    if "load" in first:
        notes.append(UNDER_LOAD)
    if first.get("shared_cores"):
        notes.append("Another timed job shared the cores, so do not trust these times.")
    for summary in summaries:
        if summary.get("lossy") and summary["departure"] is None:
            notes.append(f"{summary['accept']} is lossy, by an amount that was not measured.")
        elif summary.get("lossy"):
            notes.append(
                f"{summary['accept']} is lossy: with {summary['drafter']}, each token's "
                f"distribution is {summary['departure']:.3f} from the target's in total variation."
            )
        notes += _how_it_drafted(summary)
        if fork := summary["first_divergence"]:
            notes.append(
                f"{summary['drafter']} first differs in {fork['prompt_id']}, at token "
                f"{fork['position']}, where the two logits are {abs(fork['logit_gap']):.3g} apart."
            )
    return "\n".join([format_table([header, plain, *map(_row, summaries)], labels=2), "", *notes])


def _how_it_drafted(summary: Mapping[str, Any]) -> list[str]:
    """Says if the gate left the drafter idle, and else how often a static draft ran."""
    drafter, share = summary["drafter"], summary.get("static_share")
    was_never_asked = str(summary["gate"]).startswith("cost") and summary["width_zero_share"] == 1
    if share == 0 or was_never_asked:
        return [f"{drafter} was idle in every round: the gate expected no draft to repay its cost."]
    if share is None:
        return []
    rest = ", and the rest were plain" if share < 1 else ""
    return [f"{drafter}'s static draft ran whole in {share:.0%} of rounds{rest}."]


def format_curves(curves: Mapping[int, Mapping[int, float]], unit: str) -> str:
    sizes = sorted({size for curve in curves.values() for size in curve})
    rows = [[str(n), *(number(curve.get(n), ".2f") for curve in curves.values())] for n in sizes]
    return format_table([[unit, *(f"context {context}" for context in curves)], *rows], labels=0)


def format_table(rows: Sequence[Sequence[str]], labels: int = 1, style: str = "simple") -> str:
    """The first row is the header. The first `labels` columns align left, the rest right.

    `style` is one of tabulate's formats.
    """
    header, *body = rows
    sides = ["left" if i < labels else "right" for i in range(len(header))]
    return tabulate(body, header, style, disable_numparse=True, colalign=sides)


def drafter_label(name: str, synthetic: bool) -> str:
    return f"{name} (not a real drafter)" if synthetic else name


def _row(s: Mapping[str, Any]) -> list[str]:
    name = s["drafter"] or "none (plain again)"
    rule = "" if s.get("accept", "match") == "match" else f", {s['accept']}"
    rule += " (lossy)" if s.get("lossy") else ""
    return [
        drafter_label(name, s["synthetic"]),
        (s["gate"] or "") + rule,
        number(s["tokens_per_second"], ".1f"),
        number(s["speedup"], ".2f", "x"),
        "{:.2f} to {:.2f}".format(*s["speedup_ci"]) if s["speedup_ci"] else "-",
        number(s["tokens_per_round"], ".2f"),
        "-" if s["identical"] is None else f"{round(s['identical'] * s['outputs'])}/{s['outputs']}",
        number(s["width_zero_share"], ".0%"),
        f"{s['time_to_first_token']:.2f} s",
    ]


def too_few_units(unit_size: int) -> str:
    if unit_size == 1:
        return f"An interval needs {MIN_UNITS} prompts."
    prompts = (MIN_UNITS - 1) * unit_size + 1
    return f"An interval needs {prompts} prompts, to make {MIN_UNITS} groups of batches."


def with_interval(r: Any) -> str:
    """The speed-up of a row of results."""
    if pd.isna(r.speedup_low):
        return number(r.speedup)
    return f"{r.speedup:.2f} ({r.speedup_low:.2f}\N{EN DASH}{r.speedup_high:.2f})"


def number(value: Any, style: str = ".2f", unit: str = "") -> str:
    return "-" if pd.isna(value) else f"{value:{style}}{unit}"
