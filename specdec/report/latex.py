"""Sets a table in LaTeX so that it fits its venue's page unscaled. Its cells stay text."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from specdec.report.markup import Table, one_line
from specdec.report.styles import Style, text_width, wrap

ESCAPES = {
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
    "τ": r"$\tau$",
}
# Widths, in ems.
MIN_GAP, MAX_GAP, INNER_GAP = 0.6, 1.3, 0.5  # between columns, and between those of one span
MIN_LABEL, INDENT = 8.0, 0.5  # a wrapped label has these
SHORT_TITLE, MAX_WORD, MAX_CELL = 4.0, 9.0, 20.0
BOLD = 1.16  # bold text is this much wider
SMALLEST = 7  # points, for an interval under its span and for a table that nothing else fits
EM = {9: 9.25, 8: 8.5, 7: 7.97}  # in points, as Computer Modern's small sizes are cut wider
WIDE = "It takes both columns: use table*."
PAGE_ROWS = 10  # a longer table may break across the pages of report.tex


class Fit(NamedTuple):
    """One way to set a table."""

    width: float  # in points, as is `size`
    size: int
    is_terse: bool = False  # brackets go on a second line, and a span's headings become symbols
    wraps_labels: bool = False
    panels: int = 1  # the columns of figures are dealt into so many, one above another


class Span(NamedTuple):
    """Columns of figures under one title. Most tables have one column in each."""

    title: list[str]  # its lines
    columns: range
    width: float


def latex_table(table: Table, style: Style) -> str:
    """A bare tabular, for the paper's own float. It needs booktabs."""
    layouts = (Layout(table, fit) for fit in _fits(table, style))
    layout = next(layout for layout in layouts if layout.gap >= MIN_GAP or layout.is_narrowest)
    is_wide = layout.fit.width > style.column_width
    place = WIDE if is_wide else "It fits in one column."
    comments = [f"% {one_line(text)}" for text in [table.caption, *table.notes, place]]
    return "\n".join([*comments, *layout.lines()]) + "\n"


def latex_document(tables: Sequence[Table], captions: Mapping[str, str], style: Style) -> str:
    """Shows every table, and every figure that has a caption, as they are at the venue."""
    lines = [
        r"\documentclass{article}",
        rf"\usepackage[textwidth={style.text_width}pt,vmargin=2cm]{{geometry}}",
        r"\usepackage{times,booktabs,longtable,graphicx}",
        r"\setcounter{LTchunksize}{500}",
        r"\newenvironment{whole}{\begin{minipage}{\linewidth}\raggedright}{\end{minipage}\par}",
        r"\newenvironment{paged}{\let\tabular\longtable\let\endtabular\endlongtable}{}",
        r"\begin{document}\raggedright",
    ]
    for table in tables:
        kind = "paged" if len(table.rows) > PAGE_ROWS else "whole"
        lines += ["", rf"\begin{{{kind}}}", latex_text(table.caption) + r"\par\medskip"]
        lines += [rf"\input{{{table.name}}}\par\medskip", rf"\end{{{kind}}}"]
        lines += [*(rf"{{\small {latex_text(note)}\par}}" for note in table.notes), r"\bigskip"]
    for name, caption in captions.items():
        lines += ["", r"\begin{whole}", rf"\includegraphics{{{name}.pdf}}\par"]
        lines += [latex_text(caption), r"\end{whole}\bigskip"]
    return "\n".join([*lines, "\\end{document}\n"])


def latex_text(text: str) -> str:
    escaped = "".join(ESCAPES.get(character, character) for character in one_line(text))
    return re.sub(r"-(?=-)", "-{}", escaped)


def _fits(table: Table, style: Style) -> Iterator[Fit]:
    """From the most to the least readable."""
    column, page = style.column_width, style.text_width
    if table.subheads:  # its intervals have a line of their own in any case
        yield from (Fit(column, 9), Fit(column, 9, is_terse=True), Fit(page, 9))
    else:
        yield from (Fit(column, 9), Fit(page, 9), Fit(page, 8))
    yield from (Fit(page, 9, is_terse=True), Fit(page, 8, is_terse=True))
    for panels in itertools.count(1):
        for size in (8, SMALLEST):
            yield Fit(page, size, is_terse=True, wraps_labels=True, panels=panels)


def _heading(title: str, width: float) -> list[str]:
    """Over a narrower column, a long one takes about two lines. It may break after / or _."""
    if text_width(title) <= max(width, SHORT_TITLE):
        return [title]
    title = re.sub(r"([/_])(?=\w{3})", r"\1 ", title)
    word = max(map(text_width, title.split(" ")))
    lines = wrap(title, max(width, min(MAX_WORD, max(word, 0.6 * text_width(title)))))
    return [re.sub(r"([/_]) (?=\w{3})", r"\1", line) for line in lines]


def _wrap_name(name: str, width: float) -> list[str]:
    """Breaks it at its commas where that is enough."""
    lines: list[str] = []
    for part in re.split("(?<=,) ", name):
        if lines and text_width(f"{lines[-1]} {part}") <= width:
            lines[-1] += f" {part}"
        else:
            lines += wrap(part, width)
    return lines


class Layout:
    """Breaks every line itself, so that no word can overrun a column."""

    def __init__(self, table: Table, fit: Fit) -> None:
        self.table, self.fit = table, fit
        self._subheads = list(table.subheads.values() if fit.is_terse else table.subheads)
        self._step = len(self._subheads) or 1
        titles = table.spans or table.header[table.labels :]
        spans = [self._span(title, table.labels + i * self._step) for i, title in enumerate(titles)]
        count = max(1, math.ceil(len(spans) / fit.panels))
        self._panels = [spans[i : i + count] for i in range(0, len(spans), count)] or [[]]
        self.is_narrowest = fit.wraps_labels and count == 1 and fit.size == SMALLEST

        places = itertools.zip_longest(*self._panels)
        self._widths = [max(span.width for span in place if span) for place in places]
        self._label_widths = {
            column: max(text_width(one_line(row[column])) for row in [table.header, *table.rows])
            for column in range(table.has_sections, table.labels)
        }
        gaps = max(1, len(self._label_widths) + len(self._widths) - 1)
        room = fit.width / EM[fit.size] - sum(self._widths)
        if fit.wraps_labels:
            limit = max(MIN_LABEL, (room - gaps * MIN_GAP) / max(1, len(self._label_widths)) - 0.01)
            self._label_widths = {c: min(limit, w) for c, w in self._label_widths.items()}
        self.gap = min(MAX_GAP, (room - sum(self._label_widths.values())) / gaps)

    def lines(self) -> Iterator[str]:
        size = self.fit.size
        # A figure stands in the middle, over its interval.
        side = "c" if self._subheads or self.fit.is_terse else "r"
        span = rf"@{{\hspace{{{self._points(INNER_GAP)}}}}}".join(side * self._step)
        columns = "l" * len(self._label_widths) + span * len(self._widths)
        yield rf"\begingroup\fontsize{{{size}}}{{{size + 2}}}\selectfont"
        yield rf"\setlength{{\tabcolsep}}{{{self._points(self.gap / 2)}}}%"
        if self._subheads:
            font = rf"\fontsize{{{SMALLEST}}}{{{SMALLEST}}}\selectfont"
            yield rf"\def\interval#1{{{font}#1}}%"
        yield rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}"
        for panel in self._panels:
            yield r"\toprule" if panel is self._panels[0] else r"\midrule[\heavyrulewidth]"
            yield from self._head(panel)
            yield from self._body(panel)
        yield from (r"\bottomrule", r"\end{tabular}\endgroup")

    def _points(self, ems: float) -> str:
        return f"{math.floor(10 * ems * EM[self.fit.size]) / 10:g}pt"

    def _span(self, title: str, first: int) -> Span:
        columns, widths = range(first, first + self._step), []
        for column, subhead in itertools.zip_longest(columns, self._subheads, fillvalue=""):
            cells = (self._cell(number, int(column)) for number in range(len(self.table.rows)))
            lines = (line for cell in cells for line in cell[: 1 if self._subheads else None])
            body = max(map(text_width, lines), default=0) * (BOLD if self.table.bold else 1)
            widths.append(max(body, text_width(str(subhead))))
        width = sum(widths) + INNER_GAP * (self._step - 1)
        if self._subheads:
            under = (self._interval(number, columns) for number in range(len(self.table.rows)))
            width = max(width, *(text_width(t) * EM[SMALLEST] / EM[self.fit.size] for t in under))
        heading = _heading(one_line(title), width)
        return Span(heading, columns, max(width, *map(text_width, heading)))

    def _cell(self, number: int, column: int) -> list[str]:
        text = one_line(self.table.rows[number][column])
        stacks = self.fit.is_terse or self._subheads
        parts = re.split(r" (?=\()", text, maxsplit=1) if stacks else [text]
        return [line for part in parts for line in wrap(part, MAX_CELL)]

    def _interval(self, number: int, columns: range) -> str:
        """What goes under a span: the second line of its first cell."""
        return "".join(self._cell(number, columns[0])[1:]).strip("()")

    def _head(self, panel: list[Span]) -> Iterator[str]:
        labels = [self._label(self.table.header, column) for column in self._label_widths]
        titles = [[self._across(latex_text(line)) for line in span.title] for span in panel]
        if not self._subheads:
            yield from self._rows([*labels, *titles], at_bottom=True)
            return
        yield from self._rows([*([] for _ in labels), *titles], at_bottom=True)
        starts = (len(labels) + 1 + self._step * place for place in range(len(panel)))
        ends = [(start, start + self._step - 1) for start in starts]
        trim = self._points(self.gap / 2)
        last = len(labels) + self._step * len(self._widths)
        yield "".join(
            rf"\cmidrule(l{{{trim}}}{f'r{{{trim}}}' * (end < last)}){{{start}-{end}}}"
            for start, end in ends
        )
        subheads = [[self._subhead_cells(width)] for width in self._widths[: len(panel)]]
        yield from self._rows([*labels, *subheads], at_bottom=True)

    def _subhead_cells(self, width: float) -> str:
        """Symbols share a span's width evenly, or a long title would widen only its last column."""
        texts = list(map(latex_text, self._subheads))
        if self.fit.is_terse:
            share = (width - INNER_GAP * (self._step - 1)) / self._step
            texts = [rf"\makebox[{self._points(share)}]{{{text}}}" for text in texts]
        return " & ".join(texts)

    def _body(self, panel: list[Span]) -> Iterator[str]:
        table, section = self.table, None
        for number, row in enumerate(table.rows):
            if table.has_sections and row[0] != section:
                section, count = row[0], len(self._label_widths) + self._step * len(self._widths)
                yield r"\midrule"
                for line in wrap(one_line(section), self.fit.width / EM[self.fit.size]):
                    yield rf"\multicolumn{{{count}}}{{@{{}}l}}{{\textit{{{latex_text(line)}}}}} \\"
            elif not number:
                yield r"\midrule"
            labels = [self._label(row, column) for column in self._label_widths]
            yield from self._rows([*labels, *(self._figures(number, span) for span in panel)])

    def _label(self, row: Sequence[str], column: int) -> list[str]:
        text, width = one_line(row[column]), self._label_widths[column]
        first, *rest = [text] if text_width(text) <= width else _wrap_name(text, width - INDENT)
        return [latex_text(first), *(rf"\enspace {latex_text(line)}" for line in rest)]

    def _figures(self, number: int, span: Span) -> list[str]:
        cells = [list(map(latex_text, self._cell(number, column))) for column in span.columns]
        for column, lines in zip(span.columns, cells, strict=True):
            if (number, column) in self.table.bold:
                lines[0] = re.sub(r"^\S+", r"\\textbf{\g<0>}", lines[0])
        if not self._subheads:
            return cells[0]
        interval = latex_text(self._interval(number, span.columns))
        under = [self._across(rf"\interval{{{interval}}}")] if interval else []
        return [" & ".join(lines[0] for lines in cells), *under]

    def _across(self, text: str) -> str:
        return rf"\multicolumn{{{self._step}}}{{c}}{{{text}}}" if self._subheads else text

    def _rows(self, cells: list[list[str]], at_bottom: bool = False) -> Iterator[str]:
        """One row of the table, on as many of the tabular's as its tallest cell has lines."""
        height, labels = max(map(len, cells)), len(self._label_widths)
        blanks = [""] * labels + [" & " * (self._step - 1)] * (len(cells) - labels)
        for line in range(height):
            places = (line - (height - len(cell)) * at_bottom for cell in cells)
            texts = [
                cell[place] if 0 <= place < len(cell) else blank
                for cell, place, blank in zip(cells, places, blanks, strict=True)
            ]
            if len(texts) == labels + len(self._widths):  # the last column has no margin
                texts[-1] = texts[-1].replace("}{c}{", "}{c@{}}{", 1)
            is_last = line == height - 1
            skip = "" if height == 1 or at_bottom else "[1pt]" if is_last else "[-1.5pt]"
            yield " & ".join(texts) + rf" \\{skip}"
