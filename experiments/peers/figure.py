"""The figure of the peer benchmark: speed against KL, for every engine and format."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.peers.results import decoding_totals, rate
from specdec.report import figures

MARKERS = {"plain": "o", "draft model": "s", "n-gram": "^", "lookup": "^", "headline": "D"}
MODES = {"o": "Plain", "s": "Draft model", "^": "N-gram lookup", "D": "experiment=headline"}


def peers_figure(results: dict[str, Any]) -> Figure:
    kl = {system: quality["kl"] for system, quality in results["quality"].items()}
    kl |= {"transformers float32": 0.0, "mlx-lm q4": kl["specdec q4"]}  # the reference; our bits
    rates = {arm: rate(totals) for arm, totals in decoding_totals(results).items()}
    once = {arm: tokens / s for arm, (tokens, s) in results["slow"].items() if arm not in rates}
    colours = dict(zip(kl, figures.COLOURS, strict=True))

    figure, axes = figures.new_axes("KL from float32 (lower is better)", "Tokens a second", 3.4)
    for arm, speed in (rates | once).items():
        system, mode = arm.split(", ")
        fill = "none" if arm in once else "full"
        style: dict[str, Any] = {"marker": MARKERS[mode], "markersize": 6, "fillstyle": fill}
        axes.plot(kl[system], speed, color=colours[system], clip_on=False, **style)
    axes.set(xlim=(-0.01, None), ylim=(0, None), title="SmolLM2-1.7B on 2 cores")
    axes.locator_params("x", nbins=5)
    entries = [(Line2D([], [], color=colour, linewidth=5), s) for s, colour in colours.items()]
    entries += [
        (Line2D([], [], color="dimgrey", marker=marker, linestyle=""), mode)
        for marker, mode in MODES.items()
    ]
    figures.add_legend(axes, entries)
    return figure
