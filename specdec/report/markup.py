"""Writes a table as LaTeX, Markdown and CSV. Whatever its cells hold stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from specdec.report.tables import format_table
from specdec.store.files import write_text

LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # after \\ or in a ligature
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "†": r"\dag{}",
}


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # columns of text, before those of figures
    notes: Sequence[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_text(folder / f"{self.name}.tex", self.latex())
        write_text(folder / f"{self.name}.md", self.markdown())
        write_text(folder / f"{self.name}.csv", csv_text([self.header, *self.rows]))

    def text(self) -> str:
        """For a terminal."""
        body = format_table([self.header, *self.rows], self.labels)
        return "\n".join([self.caption, "", body, *self.notes])

    def latex(self) -> str:
        """A bare tabular, for the paper's own float. It needs booktabs."""
        grid = self._grid(latex_text, "latex_raw")  # tabulate's booktabs would escape the escapes
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            grid = grid.replace(r"\hline", rule, 1)
        comments = [f"% {_one_line(text)}" for text in [self.caption, *self.notes]]
        return "\n".join([*comments, grid]) + "\n"

    def markdown(self) -> str:
        table = self._grid(markdown_text, "pipe")
        texts = [markdown_text(self.caption), table, *map(markdown_text, self.notes)]
        return "\n\n".join(texts) + "\n"

    def _grid(self, escape: Callable[[str], str], style: str) -> str:
        rows = [list(map(escape, row)) for row in [self.header, *self.rows]]
        return format_table(rows, self.labels, style)


def latex_text(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in _one_line(text))
    return re.sub(r"-(?=-)", "-{}", escaped)


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", _one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""

    def guarded(cell: object) -> object:
        runs = isinstance(cell, str) and re.match(r"\s*[=+@]|\s*-(?![\d.]*%?$)|[\t\r]", cell)
        return f"'{cell}" if runs else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(guarded, row) for row in rows)
    return text.getvalue()


def latex_document(tables: Sequence[Table], figures: Sequence[str]) -> str:
    """Shows every table and figure, shrunk to the page if need be."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\newcommand{\fit}[1]{\sbox0{#1}%",
        r"  \ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
        r"  \ifdim\dimexpr\ht0+\dp0>.9\textheight",
        r"    \sbox0{\resizebox*{!}{.9\textheight}{\usebox0}}\fi",
        r"  \par\nopagebreak\medskip\usebox0\par\medskip}",
        r"\begin{document}",
    ]
    for table in tables:
        lines += ["", latex_text(table.caption), rf"\fit{{\input{{{table.name}}}}}"]
        lines += [*(rf"{{\small {latex_text(note)}\par}}" for note in table.notes), r"\bigskip"]
    lines += [rf"\fit{{\includegraphics{{{name}.pdf}}}}" for name in figures]
    return "\n".join([*lines, "\\end{document}\n"])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x20\x7f\x85\u2028\u2029]+", " ", text).strip()
