"""The figures of a report. Each function gives None if the runs hold nothing for it."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from specdec.analysis.latency import gains
from specdec.analysis.methods import Method, fixed_depth, labels
from specdec.analysis.metrics import acceptance_counts, note
from specdec.costs import CostTable
from specdec.costs.closed_form import expected_speedup
from specdec.store.files import replacing

# Okabe and Ito's colours, which any colour vision tells apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS) + cycler(marker=list("osD^vP*X")),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # a label with dollar signs stays text
    "text.usetex": False,
}
MAX_LINES, MAX_BARS = len(COLOURS), 32
MIN_ROUNDS = 5  # that a plotted point must rest on


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def save(figure: Figure, folder: Path, name: str) -> None:
    """Writes a PDF and a PNG with no date inside, so the same records give the same files."""
    for kind, metadata in [("pdf", {"CreationDate": None}), ("png", {})]:
        with replacing(folder / f"{name}.{kind}") as scratch:
            figure.savefig(scratch, format=kind, dpi=150, metadata=metadata, bbox_inches="tight")


def new_axes(x: str, y: str, height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, height))
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def add_legend(axes: Axes, entries: Sequence[tuple[Any, str]], total: int = 0) -> None:
    """Its title says so if only `MAX_LINES` of the `total` series are drawn."""
    title = f"{MAX_LINES} of {total}" if total > MAX_LINES else None
    handles, texts = [handle for handle, _ in entries], [fill(text, 44) for _, text in entries]
    axes.legend(handles, texts, title=title, loc="upper left", bbox_to_anchor=(1.01, 1))


def verify_cost(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    tables: dict[str, CostTable] = {}
    for method in methods:
        keys = ("weights", "kv_bits", "rows", "kernels", "threads", "costs")
        differing = [k for k in keys if len({m.settings.get(k) for m in methods}) > 1]
        name = "".join(f"{k}={method.settings[k]}, " for k in differing if k in method.settings)
        if name not in tables:
            tables[name] = method.costs
    curves = [
        (f"{name}context {context or 'any'}" + _hypothetical(table), curve)
        for name, table in tables.items()
        for context, curve in list(table.verify_ms.items())[: None if len(tables) < 3 else 1]
    ]
    figure, axes = new_axes("Rows in the pass", "Cost, in plain steps")
    entries = []
    for label, curve in curves[:MAX_LINES]:
        rows, step = sorted(curve), curve[min(curve)]
        (line,) = axes.plot(rows, [curve[n] / step for n in rows])
        is_real = "hypothetical" not in label
        entries.append((line, f"{label}, {step:.3g} ms a step" if is_real else label))
    axes.set_ylim(bottom=0)
    add_legend(axes, entries, len(curves))
    return figure


def acceptance_by_position(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    figure, axes = new_axes("Position in the draft", "Acceptance, given those before")
    entries, drafting = [], _widest(methods)
    for method in drafting[:MAX_LINES]:
        tried, right = acceptance_counts(method.rounds)
        depth = max(1, int((tried >= MIN_ROUNDS).sum()))
        (line,) = axes.plot(range(1, depth + 1), right[:depth] / tried[:depth], clip_on=False)
        entries.append((line, method.label))
    axes.set_ylim(0, 1)
    add_legend(axes, entries, len(drafting))
    return figure if entries else None


def speedup_by_depth(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    series = {name: by_depth for name, by_depth in _by_depth(methods).items() if len(by_depth) > 1}
    figure, axes = new_axes("Draft depth", "Speed-up over plain decoding")
    entries: list[tuple[Any, str]] = []
    shown = min(len(series), MAX_LINES)
    shifts = 0.08 * (np.arange(shown) - (shown - 1) / 2)  # so that no interval hides another
    for (name, by_depth), colour, shift in zip(series.items(), COLOURS, shifts, strict=False):
        found = results.loc[[by_depth[depth].label for depth in by_depth]]
        gaps = [found.speedup - found.speedup_low, found.speedup_high - found.speedup]
        bars = axes.errorbar(
            np.add(list(by_depth), shift), found.speedup, np.abs(gaps), fmt="o", color=colour
        )
        entries.append((bars, name))
        if predicted := _closed_form(
            list(by_depth.values()), range(min(by_depth), max(by_depth) + 1)
        ):
            axes.plot(list(predicted), list(predicted.values()), "--", color=colour, marker="")
    axes.axhline(1, color="grey", linewidth=0.5)
    key = Line2D([], [], color="grey", linestyle="--"), "closed form, from the cost table"
    add_legend(axes, [*entries, key], len(series))
    return figure if entries else None


def depth_by_acceptance(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    """A row for each synthetic drafter's set acceptance, or each real drafter's measured one."""
    series = sorted(_by_depth(methods).items(), key=lambda s: _acceptance(list(s[1].values())))
    depths = sorted({depth for _, by_depth in series for depth in by_depth})
    if len(series) < 2 or len(depths) < 2:
        return None
    grid = [
        [results.speedup[by_depth[d].label] if d in by_depth else np.nan for d in depths]
        for _, by_depth in series
    ]
    rates = [f"{_acceptance(list(by_depth.values())):.2f}" for _, by_depth in series]
    made_up = all(method.first.synthetic for _, by_depth in series for method in by_depth.values())
    by_rate = made_up and len(set(rates)) == len(rates)
    names = (
        rates
        if by_rate
        else [f"{name}: {rate}" for (name, _), rate in zip(series, rates, strict=True)]
    )
    what = "Acceptance (not a real drafter)" if by_rate else "Acceptance"
    figure, axes = new_axes("Draft depth", what, max(3.0, 0.25 * len(series)))
    extent = max(0.1, float(np.nanmax(np.abs(np.log2(grid)))))
    scale = matplotlib.colors.LogNorm(2**-extent, 2**extent)
    axes.imshow(grid, cmap="RdBu", norm=scale, origin="lower", aspect="auto", alpha=0.7)
    axes.set_xticks(range(len(depths)), list(map(str, depths)))
    axes.set_yticks(range(len(series)), names)
    axes.set_title("Speed-up over plain decoding", fontsize=9)
    for (row, column), value in np.ndenumerate(grid):
        if not np.isnan(value):
            axes.text(column, row, f"{value:.2f}", ha="center", va="center")
    return figure


def gate_width(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    drafting = [m for m in methods if m.rounds.width.any() and fixed_depth(m.first) is None]
    drafting = drafting or _widest(methods)
    figure, axes = new_axes("Round of the output", "Mean depth verified")
    entries = []
    for method in drafting[:MAX_LINES]:
        depths = method.rounds.drafted - note(method.rounds, "forced")
        by_round = depths.groupby(method.rounds["round"]).agg(["mean", "size"])
        shown = by_round[2 * by_round["size"] >= by_round["size"].max()]  # most outputs still go on
        (line,) = axes.plot(shown.index + 1, shown["mean"], markevery=max(1, len(shown) // 8))
        entries.append((line, method.label))
    axes.set_ylim(bottom=0)
    add_legend(axes, entries, len(drafting))
    return figure if entries else None


def round_time(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    timed = [method for method in methods if len(method.rounds)]
    shown = timed[:MAX_BARS]
    left_off = f" ({len(shown)} of {len(timed)} methods)" if len(shown) < len(timed) else ""
    figure, axes = new_axes(f"Milliseconds a round{left_off}", "", 0.8 + 0.22 * len(shown))
    start, entries = np.zeros(len(shown)), []
    for phase, colour in zip(("draft", "verify", "other"), COLOURS, strict=False):
        times = np.array([method.rounds[f"{phase}_ms"].mean() for method in shown])
        entries.append((axes.barh(range(len(shown)), times, left=start, color=colour), phase))
        start = start + times
    axes.set_yticks(range(len(shown)), [method.label for method in shown])
    axes.invert_yaxis()
    add_legend(axes, entries)
    return figure if shown else None


def gain_by_load(methods: list[Method], results: pd.DataFrame) -> Figure | None:
    """Speculation has stopped paying where a line comes down to 1."""
    loaded = [method for method in methods if "load.rate" in method.settings]
    series: dict[str, dict[float, pd.DataFrame]] = defaultdict(dict)
    for name, m in zip(labels([m.settings for m in loaded], ["load.rate"]), loaded, strict=True):
        series[name][m.settings["load.rate"]] = m.generations
    if not any(len(by_rate) > 1 for by_rate in series.values()):
        return None
    figure, axes = new_axes("Requests a second", "Gain over plain decoding")
    entries: list[tuple[Any, str]] = []
    for (name, by_rate), colour in zip(series.items(), COLOURS, strict=False):
        rates = sorted(by_rate)
        throughput, latency = zip(*(gains(by_rate[rate]) for rate in rates), strict=True)
        entries.append((axes.plot(rates, latency, "o-", color=colour)[0], name))
        axes.plot(rates, throughput, "s--", color=colour)
    rates = sorted({rate for by_rate in series.values() for rate in by_rate})
    axes.set_xscale("log")
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    axes.axhline(1, color="grey", linewidth=0.5)
    keys: Any = {"-": "in the mean time to a whole answer", "--": "in throughput"}
    entries += [
        (Line2D([], [], color="grey", linestyle=style), text) for style, text in keys.items()
    ]
    add_legend(axes, entries, len(series))
    return figure


FIGURES = (
    *(verify_cost, acceptance_by_position, speedup_by_depth),
    *(depth_by_acceptance, gate_width, round_time, gain_by_load),
)


def _hypothetical(table: CostTable) -> str:
    return "" if table.kind == "measured" else " (hypothetical)"


def _by_depth(methods: list[Method]) -> dict[str, dict[int, Method]]:
    """Methods that differ only in their fixed depth, under the label that they share."""
    fixed = [(depth, m) for m in methods if (depth := fixed_depth(m.first)) is not None]
    names = labels([m.settings | {"gate": "fixed"} for _, m in fixed], ["gate", "gate.width"])
    series: dict[str, dict[int, Method]] = defaultdict(dict)
    for name, (depth, method) in zip(names, fixed, strict=True):
        series[name][depth] = method
    return {name: dict(sorted(by_depth.items())) for name, by_depth in series.items()}


def _widest(methods: list[Method]) -> list[Method]:
    """The methods that drafted. Of a series of fixed depths, only the deepest is kept."""
    narrower = {
        m.label for by_depth in _by_depth(methods).values() for m in list(by_depth.values())[:-1]
    }
    return [m for m in methods if m.label not in narrower and len(acceptance_counts(m.rounds)[0])]


def _acceptance(series: list[Method]) -> float:
    if isinstance(given := series[0].settings.get("drafter.acceptance"), int | float):
        return given
    tried, right = acceptance_counts(pd.concat(method.rounds for method in series))
    return float(right.sum() / max(1, tried.sum()))


def _closed_form(series: list[Method], depths: range) -> dict[int, float]:
    last = series[-1]
    if (prices := last.prices) is None:
        return {}
    acceptance, context = _acceptance(series), int(last.rounds.context.mean())
    return {depth: expected_speedup(acceptance, depth, prices, context) for depth in depths}
