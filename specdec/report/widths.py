"""The figures of speed-up by a draft's width, and the series of fixed widths that they show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D

from specdec.analysis import names
from specdec.analysis.methods import Method
from specdec.analysis.metrics import acceptance_counts, note
from specdec.analysis.settings import Settings, chain_width
from specdec.costs.closed_form import expected_speedup
from specdec.report.canvas import Canvas, not_shown
from specdec.report.panels import Line, Panels, sideways_shifts
from specdec.report.styles import Style

MAX_ROWS, MAX_COLUMNS = 24, 10  # the heat map's limits
FULL_DRAFTS = 0.8  # the closed form needs drafts that fill this share of their width
MAX_SHIFT = 0.15  # the most that a point is moved sideways, in widths
NEVER_DRAFTED = "as nothing was drafted"


def speedup_by_depth(methods: list[Method], results: pd.DataFrame, style: Style) -> Canvas | None:
    drafting = [method for method in methods if has_drafts(method)]
    if not drafting:
        return None
    panels = Panels(width_series(drafting), methods, style, "Draft width", "Speed-up")
    predictions = {line.label: _closed_form(line.methods) for line in panels.lines}
    fixed = [line.label for line in panels.lines if is_fixed_chain(line.methods[0])]
    shifts = sideways_shifts(fixed, MAX_SHIFT)

    def plot(axes: Axes, line: Line, look: dict[str, Any]) -> Any:
        measured = results.loc[[method.label for method in line.methods]]
        gaps = [measured.speedup - measured.speedup_low, measured.speedup_high - measured.speedup]
        if not is_fixed_chain(line.methods[0]):
            look |= {"markerfacecolor": "white", "markersize": 4.5, "zorder": 3}
        look |= {"linestyle": "-" if len(line.methods) > 1 else "", "elinewidth": 0.5}
        if predicted := predictions[line.label]:
            dashes: dict[str, Any] = {"color": look["color"], "linewidth": 0.6}
            axes.plot(list(predicted), list(predicted.values()), "--", **dashes)
        widths = np.add(list(map(_width, line.methods)), shifts.get(line.label, 0))
        return axes.errorbar(widths, measured.speedup, np.abs(gaps), **look).lines[0]

    for axes in panels.figure.axes:
        axes.axhline(1, color="grey", linewidth=0.5, zorder=0)
    remarks = not_shown([m.label for m in methods if not has_drafts(m)], NEVER_DRAFTED)
    if not all(map(is_fixed_chain, drafting)):
        remarks.insert(0, "A hollow point is an adaptive gate or a tree, at its mean.")
    key = {"Closed form": Line2D([], [], color="grey", linestyle="--", linewidth=0.6)}
    figure = panels.draw(plot, remarks, key if any(predictions.values()) else None)
    for axes in figure.axes:
        axes.set_xlim(0, max(axes.get_xlim()[1], axes.dataLim.x1 + 0.3))
    return figure


def depth_by_acceptance(
    methods: list[Method], results: pd.DataFrame, style: Style
) -> Canvas | None:
    """A row for each synthetic drafter's set acceptance, or each real drafter's measured one."""
    lines = width_series([m for m in methods if is_fixed_chain(m) and has_drafts(m)])[:MAX_ROWS]
    widths = sorted({_width(method) for line in lines for method in line.methods})[:MAX_COLUMNS]
    if len(lines) < 2 or all(len(line.methods) < 2 for line in lines):
        return None
    lines.sort(key=lambda line: _acceptance(line.methods))
    cells = [{_width(method): method.label for method in line.methods} for line in lines]
    grid = [[results.speedup.get(row.get(width), np.nan) for width in widths] for row in cells]
    rates = [f"{_acceptance(line.methods):.2f}" for line in lines]
    by_rate = len(set(rates)) == len(rates) and all(x.methods[0].first.synthetic for x in lines)

    figure = Canvas(style, height=0.75 + (0.2 if by_rate else 0.3) * len(lines))
    what = "Acceptance" if by_rate else ""
    title = "Speed-up" + (
        " (not a real drafter)" if by_rate else ", with each drafter's acceptance"
    )
    axes = figure.add_panel("Draft width", what)
    figure.suptitle(title, fontsize=8)
    extent = 1.3 * max(0.1, float(np.nanmax(np.abs(np.log2(grid)), initial=0)))
    scale = LogNorm(2**-extent, 2**extent)
    axes.imshow(grid, cmap="RdBu", norm=scale, origin="lower", aspect="auto", alpha=0.6)
    axes.set_xticks(range(len(widths)), [f"{width:g}" for width in widths])
    named = (
        figure.fill(f"{x.label}:\N{NO-BREAK SPACE}{r}", 0.5, 7)
        for x, r in zip(lines, rates, strict=True)
    )
    axes.set_yticks(range(len(lines)), rates if by_rate else list(named))
    for (row, column), value in np.ndenumerate(grid):
        if not np.isnan(value):
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=7)
    shown = {row.get(width) for row in cells for width in widths}
    missing = [method for method in methods if method.label not in shown]
    fits = {m.label: is_fixed_chain(m) and has_drafts(m) for m in missing}
    remarks = not_shown([m for m in fits if not fits[m]], "having no chains of a fixed width")
    remarks += not_shown([m for m in fits if fits[m]], "for lack of room")
    figure.add_key({}, remarks)
    return figure


def has_drafts(method: Method) -> bool:
    return bool((method.rounds.drafted > note(method.rounds, "forced")).any())


def is_fixed_chain(method: Method) -> bool:
    return _fixed_width(method) is not None


def width_series(methods: Sequence[Method]) -> list[Line]:
    """Chains of fixed widths that differ in nothing else are one line."""

    def shared(method: Method) -> Settings:
        rest = {key: value for key, value in method.settings.items() if not key.startswith("gate")}
        return rest | {"gate": "fixed"} if is_fixed_chain(method) else method.settings

    return series(methods, shared, _width)


def series(
    methods: Sequence[Method], shared: Callable[[Method], Settings], x: Callable[[Method], float]
) -> list[Line]:
    """Joins the methods whose `shared` settings are equal. One that is alone keeps its name."""
    members = defaultdict(list)
    for method in methods:
        members[frozenset(shared(method).items())].append(method)
    settings = list(map(dict, members))
    groups = names.group_titles(settings)
    short = names.method_names(settings, groups)
    labels = names.labels(settings, short, groups)
    return [
        Line(sorted(joined, key=x), name, label, group) if len(joined) > 1 else Line.of(joined[0])
        for joined, name, label, group in zip(members.values(), short, labels, groups, strict=True)
    ]


def _fixed_width(method: Method) -> int | None:
    return chain_width(method.settings["gate"], method.settings.get("gate.width"))


def _width(method: Method) -> float:
    """The longest of its chains of a fixed width, or else the mean depth of its drafts."""
    depths = method.rounds.drafted - note(method.rounds, "forced")
    width = _fixed_width(method)
    return float(depths.mean() if width is None else min(width, depths.max()))


def _acceptance(methods: Sequence[Method]) -> float:
    if isinstance(given := methods[0].settings.get("drafter.acceptance"), int | float):
        return given
    tried, right = acceptance_counts(pd.concat(method.rounds for method in methods))
    return float(right.sum() / max(1, tried.sum()))


def _closed_form(methods: Sequence[Method]) -> dict[int, float]:
    """It assumes a whole draft in every round, which a lookup does not give."""
    first, last = methods[0], methods[-1]
    if first is last or last.rounds.drafted.sum() < FULL_DRAFTS * last.rounds.width.sum():
        return {}
    if (prices := last.prices) is None:
        return {}
    acceptance, context = _acceptance(methods), int(last.rounds.context.mean())
    widths = range(int(_width(first)), int(_width(last)) + 1)
    return {width: expected_speedup(acceptance, width, prices, context) for width in widths}
