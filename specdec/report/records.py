"""Records for a notebook: the frames of `Runs`, with a report's tables and figures on call."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import pandas as pd

from specdec.analysis import records
from specdec.analysis.records import Runs
from specdec.errors import SpecdecError

if TYPE_CHECKING:  # matplotlib loads slowly, and a run has no use for it
    from matplotlib.figure import Figure

    from specdec.report.contents import Contents, ReportOptions


@dataclass(frozen=True, repr=False)
class Records(Runs):
    """Runs that were read from disk, with a report's tables and figures."""

    def table(self, name: str = "main", /, **options: Unpack["ReportOptions"]) -> pd.DataFrame:
        """One of a report's tables. Where a row is a method's, its options follow as columns.

        "main" and "results" have a row for each method and task, with unrounded figures. Only
        "results" takes its ratios against the baseline. Any other has the cells that are printed.
        """
        contents = self._contents(options)
        if name in ("main", "results") and contents.methods:
            frame = contents.over_plain if name == "main" else contents.results
            frame = frame.join(contents.options(), on="method")
            orders = {key: frame[key].unique() for key in ("method", "name", "group", "task")}
            # With these, a pivot keeps the report's order.
            return frame.astype({k: pd.CategoricalDtype(v, True) for k, v in orders.items()})
        names = ["results"] if contents.methods else []
        for table in contents.tables():
            if table.name == name:
                frame = pd.DataFrame(table.rows, columns=table.header)
                figures = frame.iloc[:, table.labels :].apply(_as_numbers)
                frame = pd.concat([frame.iloc[:, : table.labels], figures], axis=1)
                is_by_method = table.header[0] == "Method"
                return frame.join(contents.options(), on="Method") if is_by_method else frame
            names.append(table.name)
        raise SpecdecError(f"These runs have no table {name!r}. Choose from: {', '.join(names)}.")

    def figure(self, name: str, /, **options: Unpack["ReportOptions"]) -> "Figure":
        """One of a report's figures, at its printed size."""
        from specdec.report.figures import CAPTIONS

        contents = self._contents(options)
        if figure := contents.figure(name):
            return figure
        names = ", ".join(filter(contents.figure, CAPTIONS)) or "none"
        raise SpecdecError(f"These runs have no figure {name!r}. Choose from: {names}.")

    def _contents(self, options: "ReportOptions") -> "Contents":
        from specdec.report.contents import Contents

        return Contents(self, options)


def load_runs(folder: str | os.PathLike[str], *, outputs: bool = True) -> Records:
    """Reads every finished run and replay in `folder`, at any depth.

    `outputs=False` leaves out the generations' tokens and text, which take most of the memory.
    """
    return Records(**vars(records.load_runs(folder, outputs=outputs)))


def _as_numbers(cells: pd.Series) -> pd.Series:
    """If each is one number, or missing."""
    with suppress(ValueError):
        return pd.to_numeric(cells.mask(cells == "-").str.replace(",", ""))
    return cells
