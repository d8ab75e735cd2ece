"""Reads a cost table that was typed into a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from typing import Any

from specdec.costs.curves import Curves, whole_number
from specdec.csv_header import Header, find_header

COLUMNS = ("rows", "verify_ms", "draft_ms", "context")


def from_csv(text: str) -> dict[str, Any]:
    """A line's draft_ms is for the draft that makes that many rows: one token fewer."""
    lines = text.splitlines()
    header = find_header("\n".join(lines), _is_header)
    if header is None:
        raise ValueError("no line names the columns rows and verify_ms")
    rows = csv.reader(lines[header.line :], delimiter=header.delimiter)
    return _from_rows(list(map(_column, header.cells)), rows, header.line + 1)


def _is_header(header: Header) -> bool:
    return {"rows", "verify_ms"} <= set(map(_column, header.cells))


def _column(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _from_rows(header: list[str], rows: Iterable[list[str]], first_line: int) -> dict[str, Any]:
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    verify: Curves = {}
    draft: Curves = {}
    for line, cells in enumerate(rows, start=first_line):
        row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
        if not "".join(cells).strip() or list(map(_column, cells)) == header or cells[0][:1] == "#":
            continue
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"line {line} has more cells than the header")
        needed = [
            name for name in COLUMNS if name in header and (name != "draft_ms" or row.get(name))
        ]
        values = {name: _number(row.get(name, ""), f"line {line}, {name}") for name in needed}
        context, count = whole_number(values.get("context", 0), 0), whole_number(values["rows"], 1)
        if (
            verify.setdefault(context, {}).setdefault(count, values["verify_ms"])
            != values["verify_ms"]
        ):
            raise ValueError(f"line {line} gives {count} rows a second time")
        if count > 1 and "draft_ms" in values:
            draft.setdefault(context, {})[count - 1] = values["draft_ms"]
    return {"verify_ms": verify, "draft_ms": draft}


def _number(cell: str, where: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"{where} is {cell}, which has two readings. Write it with no comma")
    digits = re.sub(r"\s|ms$", "", cell)
    if marks := re.fullmatch(r"\d{1,3}(?:([.,])\d{3})+(?!\1)[.,]\d+", digits):
        digits = digits.replace(marks[1], "")  # with both marks, the first is for thousands
    if not re.fullmatch(r"-?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", digits):
        raise ValueError(f"{where} is {cell[:20]!r}, which is no number")
    return float(digits.replace(",", "."))
