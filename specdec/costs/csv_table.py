"""Reads a cost table that was typed into a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any

from specdec.costs.curves import Curves, whole_number
from specdec.text.csv_header import Header, find_header

COLUMNS = ("rows", "verify_ms", "draft_ms", "context")
REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks")
INDEX = ("", "unnamed_0")  # pandas gives these names to a first column that only counts the lines
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+$)")  # not a spreadsheet's error, such as #REF!
TWO_READINGS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # the mark may be for thousands
GROUPED = re.compile(r"\d{1,3}([.,\s'\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
NUMBER = re.compile(r"-?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def from_csv(text: str) -> dict[str, Any]:
    """A line's draft_ms is for the draft that makes that many rows: one token fewer."""
    lines = text.splitlines()
    header = find_header("\n".join(lines), _is_header)
    if header is None:
        raise ValueError("no line names the columns rows and verify_ms")
    cells = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    rows = dict(_rows(header, cells))
    decimal = _decimal_mark([cell for row in rows.values() for cell in row.values()], header)
    verify: Curves = {}
    draft: Curves = {}
    for line, row in rows.items():
        values = {name: _number(row[name], decimal, f"line {line}, {name}") for name in row}
        length, count = whole_number(values.get("context", 0), 0), whole_number(values["rows"], 1)
        if count == 1 and values.pop("draft_ms", 0):
            raise ValueError(f"line {line} has a draft_ms, but 1 row has no draft. Leave it empty")
        for curves, size, name in ((verify, count, "verify_ms"), (draft, count - 1, "draft_ms")):
            time = values.get(name)
            if time is not None and curves.setdefault(length, {}).setdefault(size, time) != time:
                raise ValueError(f"line {line} gives {count} rows a second time")
    return {"verify_ms": verify, "draft_ms": draft}


def _is_header(header: Header) -> bool:
    return {"rows", "verify_ms"} <= set(map(_column, header.cells))


def _column(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _rows(header: Header, lines: Iterable[list[str]]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each line's number, and the cells that must hold numbers."""
    names = list(map(_column, header.cells))
    if repeated := [name for name in COLUMNS if names.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    for line, cells in enumerate(lines, start=header.line + 1):
        repeats_header = list(map(_column, cells)) == names
        if not "".join(cells).strip() or repeats_header or COMMENT.match(cells[0]):
            continue
        if "".join(cells[len(names) :]).strip():
            raise ValueError(f"line {line} has more cells than the header")
        row = {name: "" for name in names if name in COLUMNS and name != "draft_ms"}
        for place, (name, cell) in enumerate(zip(names, map(str.strip, cells), strict=False)):
            if cell and name in COLUMNS:
                row[name] = cell.removesuffix("ms").strip() or cell
            elif cell and name not in REMARKS and (place or name not in INDEX):
                raise ValueError(
                    f"it has the unknown column {header.cells[place][:40]!r}. "
                    f"Remove it, or name it one of {', '.join(COLUMNS)} or note"
                )
        yield line, row


def _decimal_mark(cells: list[str], header: Header) -> str | None:
    """The mark that the table's unambiguous numbers use. Commas between cells imply a point."""
    plain = (_ungrouped(cell) for cell in cells if not TWO_READINGS.fullmatch(cell))
    marks = {mark for cell in plain for mark in ".," if mark in cell}
    if not marks and header.delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _ungrouped(cell: str) -> str:
    groups = GROUPED.fullmatch(cell)
    return cell.replace(groups[1], "") if groups and cell[0] != "0" else cell


def _number(cell: str, decimal: str | None, where: str) -> float:
    doubt = TWO_READINGS.fullmatch(cell)
    if doubt and doubt[1] != decimal:
        whole, longer = cell.replace(doubt[1], ""), f"{cell}0"
        raise ValueError(f"{where} is {cell}, which has two readings. Write {whole} or {longer}")
    if not NUMBER.fullmatch(digits := cell if doubt else _ungrouped(cell)):
        raise ValueError(f"{where} is {cell[:20]!r}, which is no number")
    return float(digits.replace(",", "."))
