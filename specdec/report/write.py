"""From records to a folder of tables and figures."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from specdec.analysis.methods import comparable_groups, find_baseline, find_methods
from specdec.analysis.records import Runs, load_runs, read_runs
from specdec.errors import SpecdecError
from specdec.report import figures
from specdec.report.accuracy import accuracy_table
from specdec.report.folder import ReportFolder
from specdec.report.headroom import headroom_table
from specdec.report.index import write_index
from specdec.report.markup import Table, csv_text, latex_document
from specdec.report.rejections import cause_table, class_table, position_table
from specdec.report.replays import replay_table
from specdec.report.results import find_results, pairs_table, run_tables
from specdec.report.traffic import load_table, traffic_tables
from specdec.store.files import write_text

# Each gives None if the runs hold nothing for it.
FURTHER_TABLES = (
    pairs_table,
    load_table,
    accuracy_table,
    cause_table,
    class_table,
    position_table,
    headroom_table,
)
FIGURE_NAMES = [draw.__name__ for draw in figures.FIGURES]


class Report(NamedTuple):
    folder: Path
    tables: list[Table]
    figures: list[str]  # the names of those that could be drawn

    def __repr__(self) -> str:
        return f"Report({self.folder / 'index.html'})"


def write_report(
    runs: Runs | str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    baseline: str | None = None,
    seen: str | Collection[str] = (),
    split: bool = False,
) -> list[Report]:
    """Writes tables, figures and index.html, in place of any earlier report.

    Args:
        runs: the folder of a run, a sweep or a server, or what `load_runs` gives.
        output_dir: by default `report`, within the runs' folder.
        baseline: the run to compare the others with, in place of plain decoding.
        seen: the tasks that a drafter was trained on, which the tables set apart.
        split: makes a report for each group of comparable runs.
    """
    served: list[Table] = []
    if not isinstance(runs, Runs):
        served = traffic_tables(Path(runs).expanduser())
        runs = read_runs(runs, outputs=False) if served else load_runs(runs, outputs=False)
    folder = runs.folder / "report" if output_dir is None else Path(output_dir).expanduser()
    seen = [seen] if isinstance(seen, str) else seen
    with ReportFolder(folder, FIGURE_NAMES).drafting() as draft:
        if not split or runs.runs.empty:
            return [Report(folder, *_write(runs, draft, baseline, seen, served))]
        if baseline is not None:
            raise SpecdecError("A baseline fits only one group of runs. Leave out report.split.")
        reports = []
        for number, group in enumerate(comparable_groups(runs)):
            name, tasks = f"group-{number}", set(group.generations.task) & set(seen)
            made = _write(group, draft / name, None, sorted(tasks), [] if number else served)
            reports.append(Report(folder / name, *made))
        return reports


def _write(
    runs: Runs, folder: Path, baseline: str | None, seen: Collection[str], others: Sequence[Table]
) -> tuple[list[Table], list[str]]:
    """Returns the tables, `others` too, and the names of the figures that could be drawn."""
    tables, drawn = list(others), []
    if len(runs.replays):
        tables.insert(0, replay_table(runs.replays))
    methods = find_methods(runs) if len(runs.runs) else []
    if methods:
        other = None if baseline in (None, "plain") else find_baseline(methods, str(baseline))
        results = find_results(methods, other)
        further = filter(None, (make(methods) for make in FURTHER_TABLES))
        tables = [*run_tables(methods, results, other, seen), *further, *tables]
        write_text(folder / "results.csv", _as_csv(results))

        plain = results if other is None else find_results(methods, None)
        with figures.style():
            for draw in figures.FIGURES:
                if figure := draw(methods, plain[plain.pooled].set_index("method")):
                    figures.save(figure, folder, draw.__name__)
                    drawn.append(draw.__name__)
    write_pages(folder, tables, drawn)
    write_index(folder, tables, drawn, methods)
    return tables, drawn


def write_pages(folder: Path, tables: list[Table], drawn: list[str]) -> None:
    """Each table, and a page in Markdown and in LaTeX that shows them all with the figures."""
    for table in tables:
        table.save(folder)
    images = [f"![{name.replace('_', ' ')}]({name}.png)\n" for name in drawn]
    write_text(folder / "report.md", "\n".join([*(table.markdown() for table in tables), *images]))
    write_text(folder / "report.tex", latex_document(tables, drawn))


def _as_csv(results: pd.DataFrame) -> str:
    """Six digits, so that the last bit of a sum cannot change the file."""

    def cell(value: object) -> object:
        return value if not isinstance(value, float) else "" if pd.isna(value) else f"{value:.6g}"

    rows = ([cell(value) for value in row] for row in results.itertuples(index=False))
    return csv_text([list(results), *rows])
