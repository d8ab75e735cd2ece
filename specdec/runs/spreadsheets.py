"""The rows of CSV and TSV files, as spreadsheets and people write them."""

import ast
import csv
import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.runs.prompt_rows import LIST_FIELDS, MOST_BYTES, Columns, Row, plain_name

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a file of one column may leave its commas unquoted
TITLE_LINES = 50  # that may come before the header


def spreadsheet_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(MOST_BYTES)
    skipped, delimiter, header = _find_header(text, path, columns)
    names, lines = list(map(plain_name, header)), islice(io.StringIO(text), skipped, None)
    if repeated := [name for name in columns.worth_reading(names) if names.count(name) > 1]:
        raise SpecdecError(f"{path}, line {skipped} has two columns {repeated[0]!r}. Rename one.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise SpecdecError(
                f"{where} has a quote that is stray or never closed. "
                "Put the whole cell in quotes, and double those inside it."
            ) from None
        if cells is None:
            return
        is_comment = len(cells) == 1 < len(header) and cells[0].startswith("#")
        if is_comment or not "".join(cells).strip(DELIMITERS + " \n\x1a\xa0"):
            continue
        if cells[0][:200].strip(" \ufeff") == header[0].strip() and cells[1:] == header[1:]:
            continue  # files that were joined
        if any(cell.strip() for cell in cells[len(header) :]):
            raise SpecdecError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes round any text that holds {delimiter!r}."
            )
        row = dict.fromkeys(header) | dict(zip(header, cells, strict=False))
        yield {name: _value(name, cell) for name, cell in row.items()}, where


def _find_header(text: str, path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter, and the header's cells."""
    found, filled = [], []
    for number, line in enumerate(islice(io.StringIO(text), TITLE_LINES), start=1):
        line = line.lstrip("\ufeff")
        filled += [number] * bool(line.strip(DELIMITERS + " \n"))
        splits = [
            (number, d, next(csv.reader([line], delimiter=d, skipinitialspace=True), []))
            for d in (NO_DELIMITER, *DELIMITERS)
        ]
        if fitting := [split for split in splits if columns.are_among(split[2])]:
            found.append(max(fitting, key=lambda split: len(split[2])))
    if not found:
        wanted = repr(columns.chosen or "prompt")
        raise SpecdecError(
            f"{path}, line {filled[0] if filled else 1}: no header names a column {wanted}. "
            "Add that line, or name the prompts' column with data.column."
        )
    first = found[0]
    # A title may itself be the word "Prompt".
    is_title = sum(bool(cell.strip()) for cell in first[2]) == 1 and len(found) > 1
    if is_title and filled.index(found[1][0]) == filled.index(first[0]) + 1:
        return found[1]
    return first


def _value(name: str, cell: str | None) -> Any:
    """A list of turns or of messages stands in a cell as JSON, or as pandas prints it."""
    if cell is None or not cell.strip():
        return None
    if plain_name(name) in LIST_FIELDS and cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell
