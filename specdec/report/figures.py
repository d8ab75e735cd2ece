"""The figures of a report. Each function gives None if the runs hold nothing for it.

They take the methods, their pooled results against plain decoding by label, and the style.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from specdec.analysis.latency import gains
from specdec.analysis.methods import Method
from specdec.analysis.metrics import acceptance_counts, acceptance_intervals, note
from specdec.analysis.settings import is_fixed
from specdec.report.canvas import COLOURS, MAX_LINES, Canvas, look, not_shown
from specdec.report.contexts import speedup_by_context
from specdec.report.panels import Line, Panels
from specdec.report.styles import Style
from specdec.report.widths import (
    NEVER_DRAFTED,
    depth_by_acceptance,
    has_drafts,
    series,
    speedup_by_depth,
    width_series,
)

MAX_BARS = 24
MIN_ROUNDS = 5  # that a plotted point must rest on
COST_KEYS = ("model", "weights", "kv_bits", "rows", "kernels", "threads", "costs")


def verify_cost(methods: list[Method], results: pd.DataFrame, style: Style) -> Canvas | None:
    differing = [key for key in COST_KEYS if len({m.settings.get(key) for m in methods}) > 1]
    owners: dict[str, Method] = {}
    for method in methods:
        words = (f"{k}={method.settings[k]}, " for k in differing if k in method.settings)
        owners.setdefault("".join(words).removeprefix("model="), method)
    figure, entries = Canvas(style), dict[str, Any]()
    axes = figure.add_panel("Rows in the pass", "Cost, in plain steps")
    for name, method in list(owners.items())[:MAX_LINES]:
        table = method.costs
        for context, curve in list(table.verify_ms.items())[: None if len(owners) < 3 else 1]:
            rows, step = sorted(curve), curve[min(curve)]
            (line,) = axes.plot(rows, [curve[n] / step for n in rows], **look(len(entries)))
            source = f"{step:.3g} ms a step" if table.kind == "measured" else "hypothetical"
            entries[f"{name}{'context' if name else 'Context'} {context or 'any'} ({source})"] = (
                line
            )
    axes.set_ylim(bottom=0)
    crowded_out = [method.label for method in list(owners.values())[MAX_LINES:]]
    figure.add_key(entries, not_shown(crowded_out, "for lack of room"))
    return figure


def acceptance_by_position(
    methods: list[Method], results: pd.DataFrame, style: Style
) -> Canvas | None:
    """A gate picks easy positions, so its lines are kept apart from those of fixed widths."""
    widest, remarks = _widest(methods)
    if not widest:
        return None
    kinds = {True: "Fixed widths", False: "Positions that a gate picked"}
    lines = [Line.of(method, kinds[is_fixed(method.settings["gate"])]) for method in widest]

    def plot(axes: Axes, line: Line, look: dict[str, Any]) -> Any:
        tried, right = acceptance_counts(rounds := line.methods[0].rounds)
        depth = max(1, int((tried >= MIN_ROUNDS).sum()))
        positions, (low, high) = np.arange(1, len(tried) + 1), acceptance_intervals(rounds).T
        band: dict[str, Any] = {"color": look["color"], "alpha": 0.15, "linewidth": 0}
        axes.fill_between(positions[:depth], low[:depth], high[:depth], **band)
        if depth == 1:  # a band would have no width
            axes.vlines(1, low[0], high[0], color=look["color"], linewidth=0.5)
        axes.set_ylim(0, 1)
        return axes.plot(positions[:depth], (right / tried)[:depth], clip_on=False, **look)[0]

    if {line.kind for line in lines} == {kinds[False]}:
        remarks = ["A gate picked these positions, and picks easy ones.", *remarks]
    return Panels(lines, methods, style, "Position in the draft", "Acceptance").draw(plot, remarks)


def gate_width(methods: list[Method], results: pd.DataFrame, style: Style) -> Canvas | None:
    widest, remarks = _widest(methods)
    if not widest:
        return None

    def plot(axes: Axes, line: Line, look: dict[str, Any]) -> Any:
        rounds = line.methods[0].rounds
        depths = rounds.drafted - note(rounds, "forced")
        by_round = depths.groupby(rounds["round"]).agg(["mean", "size"])
        shown = by_round[2 * by_round["size"] >= by_round["size"].max()]  # most outputs still go on
        look |= {"markevery": max(1, len(shown) // 6), "linewidth": 0.7}
        return axes.plot(shown.index + 1, shown["mean"], **look)[0]

    panels = Panels(
        list(map(Line.of, widest)), methods, style, "Round of the output", "Mean width verified"
    )
    figure = panels.draw(plot, remarks)
    figure.axes[0].set_ylim(0, 1.08 * max(1, *(axes.dataLim.y1 for axes in figure.axes)))
    return figure


def round_time(methods: list[Method], results: pd.DataFrame, style: Style) -> Canvas | None:
    timed = [method for method in methods if len(method.rounds)]
    if not (shown := timed[:MAX_BARS]):
        return None
    figure = Canvas(style)
    names = [figure.fill(method.label, 0.55, 7) for method in shown]
    lines = 1 + max(name.count("\n") for name in names)
    figure.set_figheight(0.5 + (0.05 + 0.11 * lines) * len(shown))
    axes = figure.add_panel("Milliseconds a round", "")
    start, entries = np.zeros(len(shown)), {}
    for phase, colour in zip(("draft", "verify", "other"), COLOURS, strict=False):
        times = np.array([method.rounds[f"{phase}_ms"].mean() for method in shown])
        entries[phase.title()] = axes.barh(range(len(shown)), times, 0.7, start, color=colour)
        start = start + times
    axes.set_yticks(range(len(shown)), names)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    remarks = not_shown([m.label for m in methods if not len(m.rounds)], "having no rounds")
    remarks += not_shown([method.label for method in timed[MAX_BARS:]], "for lack of room")
    if any(method.is_batched for method in shown):
        axes.set_xlabel("A sequence's share of a pass, ms", loc="right")
    figure.add_key(entries, remarks)
    return figure


def gain_by_load(methods: list[Method], results: pd.DataFrame, style: Style) -> Canvas | None:
    """Speculation has stopped paying where a line comes down to 1."""

    def rate(method: Method) -> float:
        return method.settings["load.rate"]

    loaded = [method for method in methods if "load.rate" in method.settings]
    lines = series(loaded, lambda method: method.settings | {"load.rate": None}, rate)
    if all(len(line.methods) < 2 for line in lines):
        return None

    def plot(axes: Axes, line: Line, look: dict[str, Any]) -> Any:
        rates = list(map(rate, line.methods))
        throughput, latency = zip(*(gains(m.generations) for m in line.methods), strict=True)
        axes.plot(rates, throughput, linestyle="--", markerfacecolor="white", **look)
        return axes.plot(rates, latency, **look)[0]

    panels, rates = (
        Panels(lines, methods, style, "Requests a second", "Gain"),
        sorted(set(map(rate, loaded))),
    )
    for axes in panels.figure.axes:
        axes.set_xscale("log")
        axes.set_xticks(rates, [f"{each:g}" for each in rates])
        axes.minorticks_off()
        axes.axhline(1, color="grey", linewidth=0.5, zorder=0)
    keys = {
        "In time to a whole answer": Line2D([], [], color="grey"),
        "In throughput": Line2D([], [], color="grey", linestyle="--"),
    }
    unloaded = [method.label for method in methods if "load.rate" not in method.settings]
    return panels.draw(plot, not_shown(unloaded, "having met no load"), keys)


FIGURES = (
    *(verify_cost, acceptance_by_position, speedup_by_depth, speedup_by_context),
    *(depth_by_acceptance, gate_width, round_time, gain_by_load),
)
CAPTIONS = {
    "verify_cost": "What a pass of the target costs, by its rows, from the cost table.",
    "acceptance_by_position": (
        "Acceptance at each position, given that those before it were accepted. "
        "Bands are 95% intervals over conversations."
    ),
    "speedup_by_depth": "Speed-up over plain decoding by the draft's width, with 95% intervals.",
    "speedup_by_context": (
        "Speed-up over plain decoding by the prompt's length, with 95% intervals. "
        "A point pools the prompts that are nearest to one power of two."
    ),
    "depth_by_acceptance": "Speed-up over plain decoding, by fixed width and by acceptance.",
    "gate_width": "The mean width that was verified, along the output.",
    "round_time": "Where a round's time goes.",
    "gain_by_load": "Gain over plain decoding under the same arrivals, by their rate.",
}


def _widest(methods: list[Method]) -> tuple[list[Method], list[str]]:
    """Those that drafted, and remarks on the rest. A series of fixed widths gives its widest."""
    drafting = [method for method in methods if has_drafts(method)]
    narrower = [m.label for line in width_series(drafting) for m in line.methods[:-1]]
    remarks = not_shown([m.label for m in methods if not has_drafts(m)], NEVER_DRAFTED)
    remarks += not_shown(narrower, "being narrower than one that is")
    left_out = set(narrower)
    return [method for method in drafting if method.label not in left_out], remarks
