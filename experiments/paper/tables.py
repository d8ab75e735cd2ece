"""The two tables that no report has: weight formats, and where each record is from."""

import json
import re
from collections.abc import Iterable

import specdec
from experiments.paper.sources import Report, SetTable, Source, set_table
from specdec.report.markup import Table


def format_table(sweep: Report) -> SetTable:
    """Joins what paper/formats.py measured with the sweep's runs."""
    runs = specdec.load_runs(sweep.path, outputs=False).runs.set_index("weights")
    rows = []
    for name, found in json.loads((sweep.path / "passes.json").read_bytes())["formats"].items():
        run, ms = runs.loc[name], found["ms"]
        row = [name, f"{found['bits']:.2f}", f"{found['kl']:.2g}", f"{found['top_1']:.1%}"]
        row += [f"{time:.1f}" for time in ms.values()]
        rows.append([*row, f"{run.tokens_per_round:.2f}", f"{run.speedup:.2f}"])
    passes = ["1 row", *(f"{count} rows" for count in list(ms)[1:])]
    header = ["Weights", "Bits", "KL", "Top-1", *passes, "Tokens/round", "Speed-up"]
    caption = "Each format's quality, its milliseconds a pass, and what speculation gains."
    note = f"KL and top-1 are against float32, over {found['positions']:,} positions."
    return set_table(Table(sweep.path.name, caption, header, rows, notes=[note]))


def origin_table(sources: Iterable[Source]) -> SetTable:
    rows = []
    for source in sources:
        made = source.manifest
        cpu = re.sub(r"\(R\)| Processor| @ \S+|, \d+ cores", "", made["hardware"])
        kernels = f"{made['kernels']}, version {made['kernel_version']}"
        version, commit = made.get("versions", {}).get("specdec"), made.get("commit")
        short = re.sub(r"^(\w{7})\w*", r"\1", commit or "-")
        rows.append([source.path.stem, cpu, kernels, version or "-", short])
    header = ["Record", "CPU", "Kernels", "specdec", "Commit"]
    notes = [
        "The code called itself 0.1.0 up to and including release 0.2.0.",
        "A dirty commit had edits beyond it.",
        "The peer benchmark and the replays record no version but their kernels'.",
    ]
    return set_table(Table("records", "Where each record is from.", header, rows, 3, notes))
