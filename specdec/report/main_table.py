"""The table that papers in the field lead with: methods by task, against plain decoding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.settings import FLAGS
from specdec.report.markup import Table
from specdec.report.tables import number, with_interval

PLAIN = "Plain decoding"
SUBHEADS = {"Speed-up": "S", "τ": "τ"}
CAPTION = (
    "Speed-up (S) over plain decoding, with its paired 95% interval, and tokens a round (τ). "
    "The best is in bold."
)


def main_table(methods: Sequence[Method], results: pd.DataFrame, notes: Sequence[str]) -> Table:
    """Each target, temperature or other kind of plain decoding has a group of rows."""
    groups, cells = defaultdict(list), defaultdict[object, list[str]](list)
    for method in methods:
        groups[method.group].append(method)
    for r in results.itertuples():
        cells[r.method] += [with_interval(r), number(r.tokens_per_round)]
    tasks = list(results.task[results.method == methods[0].label])
    labels = ["Setting", "Method"] if len(groups) > 1 else ["Method"]

    rows: list[list[str]] = []
    bold = set()
    for group, members in groups.items():
        figures = [["1.00"] * 2 * len(tasks), *(cells[method.label] for method in members)]
        rivals = [0, *(1 + place for place in find_rivals(members))]
        bold |= {(len(rows) + row, len(labels) + column) for row, column in _best(figures, rivals)}
        names = [PLAIN, *(method.name for method in members)]
        rows += [
            [group, name][-len(labels) :] + row for name, row in zip(names, figures, strict=True)
        ]
    if any(len(find_rivals(members)) < len(members) for members in groups.values()):
        notes = ["A lossy or synthetic method is never marked as better than another.", *notes]
    header = [*labels, *(f"{task} {subhead}" for task in tasks for subhead in ("speed-up", "τ"))]
    shape = bold, len(groups) > 1, tasks, SUBHEADS
    return Table("main", CAPTION, header, rows, len(labels), notes, *shape)


def find_rivals(methods: Sequence[Method]) -> list[int]:
    """The places of the real, lossless ones, or of all if there is none."""
    unfair = {FLAGS["lossy"], FLAGS["synthetic"]}
    fair = [i for i, method in enumerate(methods) if not unfair & set(method.settings["flags"])]
    return fair or list(range(len(methods)))


def _best(figures: list[list[str]], rows: list[int]) -> Iterator[tuple[int, int]]:
    """Among these rows, by the figures as printed, so that two which read the same are alike."""
    for column, cells in enumerate(zip(*figures, strict=True)):
        values = {row: float(cells[row].split()[0]) for row in rows if cells[row] != "-"}
        best = max(values.values())
        yield from ((row, column) for row, value in values.items() if value == best)
