"""From records to a folder of tables and figures."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import pandas as pd

from specdec.analysis.methods import comparable_groups
from specdec.analysis.records import Runs, load_runs, read_runs
from specdec.errors import SpecdecError
from specdec.report import canvas
from specdec.report.contents import Contents, ReportOptions, as_texts, names_in, names_of
from specdec.report.figures import CAPTIONS
from specdec.report.folder import ReportFolder
from specdec.report.index import write_index
from specdec.report.latex import latex_document
from specdec.report.markup import Table, csv_text
from specdec.report.traffic import traffic_tables
from specdec.store.files import write_text

FIGURE_NAMES = list(CAPTIONS)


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
    split: bool = False,
    **options: Unpack[ReportOptions],
) -> list[Report]:
    """Writes tables, figures and index.html, in place of any earlier report.

    Args:
        runs: the folder of a run, a sweep or a server, or what `load_runs` gives.
        output_dir: by default `report`, within the runs' folder.
        split: makes a report for each group of comparable runs.
        options: `baseline`, `names`, `order`, `style` and `seen`.
    """
    served: list[Table] = []
    if not isinstance(runs, Runs):
        served = traffic_tables(Path(runs).expanduser())
        runs = read_runs(runs, outputs=False) if served else load_runs(runs, outputs=False)
    folder = runs.folder / "report" if output_dir is None else Path(output_dir).expanduser()
    with ReportFolder(folder, FIGURE_NAMES).drafting() as draft:
        if not split or runs.runs.empty:
            return [Report(folder, *_write(Contents(runs, options), draft, served))]
        if options.get("baseline") is not None:
            raise SpecdecError("A baseline fits only one group of runs. Leave out report.split.")
        reports = []
        for number, group in enumerate(comparable_groups(runs)):
            name, contents = f"group-{number}", Contents(group, _options_for(group, options))
            made = _write(contents, draft / name, [] if number else served)
            reports.append(Report(folder / name, *made))
        return reports


def _options_for(group: Runs, options: ReportOptions) -> ReportOptions:
    """Without the methods and tasks that only other groups have."""
    known = names_in(group, names_of(options))
    names = {old: new for old, new in names_of(options).items() if old in known}
    order = [name for name in as_texts(options.get("order")) if name in known]
    seen = [task for task in as_texts(options.get("seen")) if task in known]
    return options | {"names": names, "order": order, "seen": seen}


def _write(
    contents: Contents, folder: Path, others: Sequence[Table]
) -> tuple[list[Table], list[str]]:
    """Returns the tables, `others` too, and the names of the figures that could be drawn."""
    tables, drawn = [*contents.tables(), *others], []
    if contents.methods:
        write_text(folder / "results.csv", _as_csv(_results_with_options(contents)))
    for name in FIGURE_NAMES:
        if figure := contents.figure(name):
            canvas.save(figure, folder, name)
            drawn.append(name)
    captions = {name: CAPTIONS[name] for name in drawn}
    write_pages(folder, tables, captions, contents)
    write_index(folder, contents, tables, captions)
    return tables, drawn


def write_pages(
    folder: Path, tables: Sequence[Table], captions: Mapping[str, str], contents: Contents
) -> None:
    """Each table, and a page in Markdown and in LaTeX that shows them all with the figures."""
    for table in tables:
        save_table(folder, table, contents.latex(table))
    images = [f"![{name.replace('_', ' ')}]({name}.png)\n\n{c}\n" for name, c in captions.items()]
    write_text(folder / "report.md", "\n".join([*(table.markdown() for table in tables), *images]))
    write_text(folder / "report.tex", latex_document(tables, captions, contents.style))


def save_table(folder: Path, table: Table, latex: str) -> None:
    write_text(folder / f"{table.name}.tex", latex)
    write_text(folder / f"{table.name}.md", table.markdown())
    write_text(folder / f"{table.name}.csv", csv_text([table.header, *table.rows]))


def _results_with_options(contents: Contents) -> pd.DataFrame:
    """Scripts find a row by `method`, so it spells the set-up out unless the user named it."""
    results = contents.results.join(contents.options(), on="method")
    keys = {m.label: m.label if "name" in m.settings else m.setup for m in contents.methods}
    return results.assign(method=results.method.map(keys))


def _as_csv(results: pd.DataFrame) -> str:
    """Six digits, so that the last bit of a sum cannot change the file."""

    def cell(value: object) -> object:
        return value if not isinstance(value, float) else "" if pd.isna(value) else f"{value:.6g}"

    rows = ([cell(value) for value in row] for row in results.itertuples(index=False))
    return csv_text([list(results), *rows])
