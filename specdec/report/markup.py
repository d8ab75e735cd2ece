"""A table, as Markdown, CSV and for a terminal. Whatever its cells hold stays text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from specdec.report.tables import format_table


@dataclass(frozen=True)
class Table:
    """`header` and `rows` say it all. The fields after `notes` only shape it for print."""

    name: str  # the stem of its files
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # columns of text, before those of figures
    notes: Sequence[str] = field(default_factory=list)
    bold: Collection[tuple[int, int]] = ()  # the row and column of cells whose first word is bold
    has_sections: bool = False  # the first column holds the titles of groups of rows
    # Titles over groups of columns, and each group's headings, with a symbol for each.
    spans: Sequence[str] = ()
    subheads: Mapping[str, str] = field(default_factory=dict)

    def in_sections(self, names: Mapping[str, tuple[str, str]]) -> "Table":
        """Heads each group's rows with its title. `names` has each label's group and name."""
        sections: dict[str, list[list[str]]] = {}
        group = ""
        for row in self.rows:
            group = names[row[0]][0] if row[0] in names else group
            short = {c: names[c][1] for c in row if c in names and names[c][0] == group}
            sections.setdefault(group, []).append([group, *(short.get(c, c) for c in row)])
        rows = [row for section in sections.values() for row in section]
        header = ["Setting", *self.header]
        return replace(self, header=header, rows=rows, labels=self.labels + 1, has_sections=True)

    def text(self) -> str:
        """The table as a terminal shows it."""
        body = format_table([self.header, *self.rows], self.labels)
        return "\n".join([self.caption, "", body, *self.notes])

    def markdown(self) -> str:
        header, *rows = (list(map(markdown_text, row)) for row in [self.header, *self.rows])
        for row, column in self.bold:
            rows[row][column] = re.sub(r"^\S+", r"**\g<0>**", rows[row][column])
        table = format_table([header, *rows], self.labels, "pipe")
        texts = [markdown_text(self.caption), table, *map(markdown_text, self.notes)]
        return "\n\n".join(texts) + "\n"


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""

    def guarded(cell: object) -> object:
        runs = isinstance(cell, str) and re.match(r"\s*[=+@]|\s*-(?![\d.]*%?$)|[\t\r]", cell)
        return f"'{cell}" if runs else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(guarded, row) for row in rows)
    return text.getvalue()


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x20\x7f\x85\u2028\u2029]+", " ", text).strip()
