"""Rebuilds the paper's tables and figures from experiments/records. It needs no model."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import specdec
from experiments.peers.figure import peers_figure
from experiments.peers.results import peer_tables
from specdec.analysis.methods import find_methods
from specdec.analysis.metrics import measure
from specdec.analysis.speedups import over_arm, over_plain
from specdec.report import canvas
from specdec.report.contents import Contents, ReportOptions
from specdec.report.figures import CAPTIONS
from specdec.report.latex import latex_document, latex_table
from specdec.report.markup import Table
from specdec.report.replays import replay_table
from specdec.report.styles import DEFAULT, STYLES
from specdec.report.write import save_table
from specdec.store.files import write_text

EXPERIMENTS = Path(__file__).parents[1]
RECORDS = EXPERIMENTS / "records"
STYLE = STYLES[DEFAULT]
# Of each report: the tasks that resemble a drafter's training data, then its tables and figures.
REPORTS = {
    "headline": (
        [],
        ["main", "overview", "definitions", "rejections", "headroom"],
        ["verify_cost"],
    ),
    "headline-avx2": ([], ["main", "overview", "definitions"], ["verify_cost"]),
    "headline-maths-code": (["maths", "code"], ["main"], []),
    "headline-long": ([], ["overview"], []),
    "load": ([], ["load"], ["gain_by_load"]),
    "drafters": (
        ["Maths"],
        ["main", "definitions"],
        ["round_time", "gate_width"],
    ),
    "trained": (["maths", "code"], ["main", "overview"], []),
    "trained-width-4": (["maths", "code"], ["tokens_per_round"], ["acceptance_by_position"]),
    "depth": ([], [], ["depth_by_acceptance", "speedup_by_depth"]),
    "rules": ([], ["overview"], []),
    "trees": ([], ["overview"], []),
    "never-right": ([], ["overview"], []),
}
ORDERS = {"drafters": ["Small model", "N-gram", "DFlash2", "MTP"]}
CHOICES = {
    "q8": "The trained 135M at 8 bits",
    "q6": "At 6 bits",
    "choices": "At 4 bits, calibrated",
    "fitted": "In one tree with n-grams, by fitted chances",
    "mix": "Spared where an n-gram's confidence is 0.5",
    "sparing": "Spared where its fitted chance is 0.7",
}
LEVERS = {
    "rounded": "The 135M, rounded to 4 bits",
    "calibrated": "Calibrated",
    "vocabulary": "With a vocabulary that follows the text",
    "trained": "Trained, and fed the target's taps",
    "ablation": "Mixed with n-grams: the headline",
}


def report_parts(name: str, folder: Path, draws: bool) -> tuple[list[Table], dict[str, str]]:
    """Its tables, and the captions of its figures."""
    seen, wanted, drawn = REPORTS[name]
    options = ReportOptions(seen=seen, order=ORDERS.get(name, []))
    contents = Contents(specdec.load_runs(RECORDS / name, outputs=False), options)
    tables = {table.name: table for table in contents.tables()}
    for kind in drawn:
        if draws and (figure := contents.figure(kind)):
            canvas.save(figure, folder, f"{name}-{kind}")
    chosen = [replace(tables[kind], name=f"{name}-{kind}") for kind in wanted]
    return chosen, {f"{name}-{kind}": CAPTIONS[kind] for kind in drawn}


def format_table(name: str, key: str, sizes: dict[str, tuple[str, str]], caption: str) -> Table:
    """Joins what paper/formats.py measured with the sweep's runs."""
    runs = specdec.load_runs(RECORDS / name).runs
    runs.index = [str(int(x)) if isinstance(x, float) else x for x in runs[key].fillna(16.0)]
    rows = []
    for label, measured in _read(f"{name}/passes.json")["formats"].items():
        run, ms = runs.loc[label], measured["ms"]
        row = [label, *(format(measured[field], style) for field, style in sizes.values())]
        row += [
            f"{measured['kl']:.2g}",
            f"{measured['top_1']:.1%}",
            *(f"{x:.1f}" for x in ms.values()),
        ]
        row += [f"{run.tokens_per_round:.2f}", f"{run.speedup:.2f}"]
        rows.append([*row, f"{round(run.identical * run.outputs)}/{run.outputs}"])
    header = [name.title(), *sizes, "KL", "Top-1", "1 row", *(f"{n} rows" for n in list(ms)[1:])]
    positions = measured["positions"]
    note = f"KL and top-1 are against float32, over {positions:,} positions. Rows are in ms."
    return Table(
        name, caption, [*header, "Tokens/round", "Speed-up", "Identical"], rows, notes=[note]
    )


def arms_table(name: str, arms: dict[str, str], caption: str) -> Table:
    """The arms of one run, in this order and under these names."""
    methods = find_methods(specdec.load_runs(RECORDS / name, outputs=False))
    by_run = {method.first.run: method.generations for method in methods}
    rows, above = [], None
    for run, label in arms.items():
        figures = measure(g := by_run[run], over_plain(g))
        step = "" if above is None else _ratio(over_arm(g, above))
        same = f"{round(figures['identical'] * figures['outputs'])}/{figures['outputs']}"
        rows.append([label, f"{figures['tokens_per_round']:.2f}", _ratio(figures), step, same])
        above = g
    header = ["Drafter", "Tokens/round", "Speed-up", "Over the row above", "Identical"]
    return Table(name, caption, header, rows)


def _ratio(found: dict[str, Any]) -> str:
    return "{:.2f} ({:.2f}\N{EN DASH}{:.2f})".format(found["speedup"], *found["speedup_ci"])


def _read(name: str) -> Any:
    return json.loads((RECORDS / name).read_bytes())


def build(folder: Path, draws: bool = True) -> None:
    """Fills `folder`, and writes beside it paper.md: the text with each table in its place."""
    peers = _read("peers.json")
    tables, drawn = peer_tables(peers), {"peers": "Speed against KL from float32."}
    tables += [replace(table, name="peers-ik") for table in peer_tables(_read("peers-ik.json"))]
    if draws:
        with canvas.styled(STYLE):
            canvas.save(peers_figure(peers, STYLE), folder, "peers")
    for name in REPORTS:
        more_tables, captions = report_parts(name, folder, draws)
        tables, drawn = tables + more_tables, drawn | captions
    sizes = {"Bits": ("bits", ".2f"), "MLP error": ("mlp_error", ".2g")}
    tables += [
        replace(replay_table(pd.read_csv(RECORDS / "gates/replays.csv")), name="gates"),
        arms_table("choices", CHOICES, "Candidates for the headline, on training prompts."),
        arms_table("ablation", LEVERS, "Each row adds one lever to the row above."),
        format_table(
            "weights", "weights", sizes, "SmolLM2-360M in each format, with MTP drafting."
        ),
        format_table(
            "cache",
            "kv_bits",
            {"MB": ("megabytes", ".0f")},
            "The same at q8, by the cache's bits, at 4,000 tokens.",
        ),
    ]
    parts = {f"figure {name}": f"![{name}]({folder.name}/{name}.png)" for name in drawn}
    for table in tables:
        save_table(folder, table, latex_table(table, STYLE))
        parts[f"table {table.name}"] = table.markdown().rstrip()
    text = Path(__file__).with_name("text.md").read_text(encoding="utf-8")
    write_text(folder.parent / "paper.md", text.format_map(parts))
    write_text(folder / "paper.tex", latex_document(tables, drawn, STYLE))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    build(EXPERIMENTS / "built")
