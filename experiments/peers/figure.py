"""The figure of the peer benchmark: speed against KL, for every engine and format."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.peers.results import decoding_totals, rate
from specdec.report.canvas import COLOURS, Canvas
from specdec.report.styles import Style

MARKERS = {"plain": "o", "draft model": "s", "n-gram": "^", "lookup": "^", "headline": "D"}
MODES = {"o": "Plain", "s": "Draft model", "^": "N-gram lookup", "D": "experiment=headline"}


def peers_figure(results: dict[str, Any], style: Style) -> Figure:
    kl = {system: quality["kl"] for system, quality in results["quality"].items()}
    kl |= {"transformers float32": 0.0, "mlx-lm q4": kl["specdec q4"]}  # the reference; our bits
    rates = {arm: rate(totals) for arm, totals in decoding_totals(results).items()}
    once = {arm: tokens / s for arm, (tokens, s) in results["slow"].items() if arm not in rates}
    colours = dict(zip(kl, COLOURS, strict=True))

    figure = Canvas(style, height=2.1)
    axes = figure.add_panel(
        "KL from float32 (lower is better)", "Tokens a second", "SmolLM2-1.7B on 2 cores"
    )
    for arm, speed in (rates | once).items():
        system, mode = arm.split(", ")
        fill = "none" if arm in once else "full"
        look: dict[str, Any] = {"marker": MARKERS[mode], "markersize": 4.5, "fillstyle": fill}
        axes.plot(kl[system], speed, color=colours[system], clip_on=False, **look)
    axes.set(xlim=(-0.01, None), ylim=(0, None))
    axes.locator_params("x", nbins=5, integer=False)
    entries = {system: Line2D([], [], color=c, linewidth=4) for system, c in colours.items()}
    entries |= {
        mode: Line2D([], [], color="dimgrey", marker=marker, linestyle="")
        for marker, mode in MODES.items()
    }
    figure.add_key(entries)
    return figure
