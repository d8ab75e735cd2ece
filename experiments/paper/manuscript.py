"""Fills in text.md from the records, as pandoc's Markdown with each table in both forms.

A passage runs from a heading or a comment to the next. One that opens an absent record is left out.
"""

import re
from pathlib import Path
from typing import Unpack

import jinja2

from experiments.paper.sources import STYLE, Plot, SetTable, Source, open_source
from experiments.paper.tables import format_table, origin_table
from experiments.paper.training import Trainings
from specdec.report.contents import ReportOptions
from specdec.report.latex import WIDE, latex_text
from specdec.report.markup import markdown_text

BUILT = "built"  # the folder of the tables and figures, beside the paper
PASSAGE = re.compile(r"^(?=#+ |<!--)", re.MULTILINE)


class AbsentRecordError(Exception):
    pass


class Manuscript:
    """`text` is the result. It shows `tables` and `plots`, and lacks the records in `absent`."""

    def __init__(self, template: str, records: Path) -> None:
        self.tables: list[SetTable] = []
        self.plots: list[Plot] = []
        self.absent: set[str] = set()
        self._records = records
        self._sources: dict[str, Source] = {}
        self._floats: list[str] = []  # of the passage in hand
        self._jinja = jinja2.Environment(
            comment_start_string="<!--",
            comment_end_string="-->",
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined=jinja2.StrictUndefined,
        )
        self._jinja.globals |= {
            "record": self._record,
            "table": self._table,
            "figure": self._figure,
            "formats": format_table,
            "trainings": Trainings,
            "origins": lambda: origin_table(self._sources.values()),
        }
        self.text = "".join(map(self._passage, PASSAGE.split(template)))

    def _passage(self, template: str) -> str:
        tables, plots, self._floats = len(self.tables), len(self.plots), []
        try:
            return self._jinja.from_string(template).render() + "".join(self._floats)
        except AbsentRecordError:
            del self.tables[tables:], self.plots[plots:]
            return ""

    def _record(self, name: str, **options: Unpack[ReportOptions]) -> Source:
        """The report's options count where the record is first opened."""
        if not (path := self._records / name).exists():
            self.absent.add(name)
            raise AbsentRecordError(name)
        if name not in self._sources:
            self._sources[name] = open_source(path, options)
        return self._sources[name]

    def _table(self, shown: SetTable, lead: str = "") -> str:
        """Puts it after the passage, and returns what the prose calls it."""
        self.tables.append(shown)
        table, label = shown.table, f"Table {len(self.tables)}"
        caption = " ".join([lead, table.caption, *table.notes]).strip()
        latex = _float("table", WIDE in shown.latex, rf"\input{{{table.name}}}", caption)
        return self._place(label, latex, f"**{label}.** {markdown_text(lead)} {table.markdown()}")

    def _figure(self, plot: Plot, lead: str = "") -> str:
        self.plots.append(plot)
        label, caption = f"Figure {len(self.plots)}", f"{lead} {plot.caption}".strip()
        is_wide = plot.figure.points > STYLE.column_width
        latex = _float("figure", is_wide, rf"\includegraphics{{{plot.name}.pdf}}", caption)
        page = f"![{label}]({BUILT}/{plot.name}.png)\n\n**{label}.** {markdown_text(caption)}\n"
        return self._place(label, latex, page)

    def _place(self, label: str, latex: str, page: str) -> str:
        self._floats.append(f"\n```{{=latex}}\n{latex}\n```\n\n```{{=gfm}}\n{page}\n\n```\n\n")
        return label.replace(" ", "\N{NO-BREAK SPACE}")


def _float(kind: str, is_wide: bool, body: str, caption: str) -> str:
    kind += "*" * is_wide
    return rf"\begin{{{kind}}}\centering{body}\caption{{{latex_text(caption)}}}\end{{{kind}}}"
