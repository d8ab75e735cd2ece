"""The figure of speed-up by the length of the prompt."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from specdec.analysis.methods import Method
from specdec.analysis.speedups import over_plain
from specdec.analysis.statistics import MIN_UNITS
from specdec.report.canvas import Canvas, not_shown
from specdec.report.panels import Line, Panels, sideways_shifts
from specdec.report.styles import Style

MAX_SHIFT = 0.12  # the most that a point is moved sideways, in doublings
MAX_TICKS = 7


def speedup_by_context(methods: list[Method], results: pd.DataFrame, style: Style) -> Canvas | None:
    """A batch's prompts share their passes, so none of them has a speed of its own."""
    found = {m.label: by_length(m.generations) for m in methods if not m.is_batched}
    points = {label: frame.dropna() for label, frame in found.items()}
    lines = [Line.of(method) for method in methods if len(points.get(method.label, ())) > 1]
    if not lines:
        return None
    panels = Panels(lines, methods, style, "Tokens in the prompt", "Speed-up")
    labels = [line.label for line in panels.lines]
    shifts = sideways_shifts(labels, MAX_SHIFT)

    def plot(axes: Axes, line: Line, look: dict[str, Any]) -> Any:
        p = points[line.label]
        lengths = p.length * 2 ** shifts[line.label]
        gaps = [p.speedup - p.low, p.high - p.speedup]
        return axes.errorbar(lengths, p.speedup, np.abs(gaps), elinewidth=0.5, **look).lines[0]

    powers = [power for label in labels for power in points[label].index]
    every = range(min(powers), max(powers) + 1)
    ticks = [2**power for power in every[:: 1 + (len(every) - 1) // MAX_TICKS]]
    for axes in panels.figure.axes:
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.axhline(1, color="grey", linewidth=0.5, zorder=0)
    drawn = {line.label for line in lines}
    remarks = not_shown([m.label for m in methods if m.is_batched], "being batched")
    remarks += not_shown([label for label in found if label not in drawn], "having no two lengths")
    if any(len(points[label]) < len(found[label]) for label in labels):
        remarks.append(f"A length with no interval is left out. One needs {MIN_UNITS} prompts.")
    return panels.draw(plot, remarks)


def by_length(g: pd.DataFrame) -> pd.DataFrame:
    """The mean length, the speed-up and its interval, by the length's nearest power of two."""
    rows = {}
    for power, part in g.groupby(np.log2(g.prompt_length).round().astype(int)):
        found = over_plain(part)
        interval = found["speedup_ci"] or [None, None]
        rows[power] = [part.prompt_length.mean(), found["speedup"], *interval]
    return pd.DataFrame(rows, ["length", "speedup", "low", "high"], dtype=float).T
