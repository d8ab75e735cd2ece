"""From records to a folder of tables and figures."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from specdec.analysis import figures
from specdec.analysis.markup import Table, csv_text, latex_document
from specdec.analysis.methods import find_baseline, find_methods
from specdec.analysis.records import Runs
from specdec.analysis.replays import replay_table
from specdec.analysis.results import find_results, run_tables
from specdec.files import write_text


def write_report(
    runs: Runs, folder: Path, baseline: str | None = None, seen: Collection[str] = ()
) -> tuple[list[Table], list[str]]:
    """Returns the tables, and the names of the figures that the runs held something for."""
    tables, drawn = [replay_table(runs.replays)] if len(runs.replays) else [], []
    if len(runs.runs):
        methods = find_methods(runs)
        other = None if baseline in (None, "plain") else find_baseline(methods, str(baseline))
        results = find_results(methods, other)
        tables = run_tables(methods, results, other, seen) + tables
        write_text(folder / "results.csv", _as_csv(results))

        plain = results if other is None else find_results(methods, None)
        with figures.style():
            for draw in figures.FIGURES:
                if figure := draw(methods, plain[plain.pooled].set_index("method")):
                    figures.save(figure, folder, draw.__name__)
                    drawn.append(draw.__name__)
    write_pages(folder, tables, drawn)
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
