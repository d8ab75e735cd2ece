"""The rows of CSV and TSV files, as spreadsheets and people write them."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.runs.prompt_rows import LIST_FIELDS, MOST_BYTES, Columns, Row, plain_name

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a file of one column may leave its commas unquoted
TITLE_LINES = 50  # that may come before the header
IS_DATA = re.compile(r"\s*[\d.]+\s*|.*\?\s*|\s*(\S+\s+){4}\S.*")  # a number, or a sentence
OPENS_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
# A string or a mapping's end, and any gap before the next: NumPy prints a list with no commas.
ITEM_END = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\})(\s+(?=["'{]))?""")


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
        yield {name: _value(name, cell, where) for name, cell in row.items()}, where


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
        fitting = [split for split in splits if columns.are_among(split[2])]
        if len(filled) > 1:  # a row of data may hold the word "question" too
            fitting = [split for split in fitting if not any(map(IS_DATA.fullmatch, split[2]))]
        if fitting:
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


def _value(name: str, cell: str | None, where: str) -> Any:
    """A list of turns or of messages stands in a cell as JSON, or as Python or NumPy prints it."""
    if cell is None or not cell.strip():
        return None
    is_list = plain_name(name) in LIST_FIELDS and cell.lstrip().startswith("[")
    if not (is_list or (plain_name(name) == "prompt" and OPENS_CHAT.match(cell))):
        return cell
    text = ITEM_END.sub(lambda item: item[1] + "," * bool(item[2]), cell.strip())
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise SpecdecError(f"{where} has a list in {name!r} that cannot be read. Write it as JSON.")
