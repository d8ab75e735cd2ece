"""Prompts' rows from CSV and TSV files, as spreadsheets and people write them."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, tee
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.rows import LIST_FIELDS, MAX_BYTES, Columns, Row, plain_name
from specdec.text.csv_header import DELIMITERS, Header, find_header

TITLE_LINES = 50  # this many lines may come before the header
IS_DATA = re.compile(r"\s*[\d.]+\s*|.*\?\s*|\s*(\S+\s+){4}\S.*")  # a number, or a sentence
IS_NAME = re.compile(r"\s*(?:[\w-]+(?::? \w+)?\s*)?")  # a name has one or two words
OPENS_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
# A string or a mapping's end, and any gap before the next: NumPy prints a list with no commas.
ITEM_END = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\})(\s+(?=["'{]))?""")


def csv_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    found = _prompts_header(text, path, columns)
    skipped, delimiter, header = found.line, found.delimiter, found.cells
    names = list(map(plain_name, header))
    if repeated := [name for name in columns.worth_reading(names) if names.count(name) > 1]:
        raise SpecdecError(f"{path}, line {skipped} has two columns {repeated[0]!r}. Rename one.")
    is_fenced = text.lstrip().startswith("```")
    lines, raw = tee(islice(io.StringIO(text), skipped, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        done = reader.line_num
        where = f"{path}, line {skipped + done + 1}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise SpecdecError(
                f"{where} has a quote that is stray or never closed. "
                "Put the whole cell in quotes, and double those inside it."
            ) from None
        if cells is None:
            return
        opening, *_ = islice(raw, reader.line_num - done)
        if opening.startswith("#") and len(cells) < len(header):
            raise SpecdecError(
                f"{where} starts with # and is short of cells, so it may be a comment or a row. "
                "Remove it, or put its text in quotes."
            )
        if not "".join(cells).strip(DELIMITERS + " \n\x1a\xa0"):
            continue
        if is_fenced and opening.strip() == "```":
            continue  # it closes the fence round a table that was pasted from Markdown
        if cells[0][:200].strip(" \ufeff") == header[0].strip() and cells[1:] == header[1:]:
            continue  # files that were joined
        if any(cell.strip() for cell in cells[len(header) :]):
            raise SpecdecError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes round any text that holds {delimiter!r}."
            )
        row = dict.fromkeys(header) | dict(zip(header, cells, strict=False))
        yield {name: _value(name, cell, where) for name, cell in row.items()}, where


def opening_header(text: str, columns: Columns) -> Header | None:
    """The first line, if it holds nothing but names of columns, and one is for prompts."""

    def is_header(line: Header) -> bool:
        are_names = all(IS_NAME.fullmatch(cell) for cell in line.cells)
        return are_names and not line.under_title and columns.are_among(line.cells)

    return find_header(text, is_header, TITLE_LINES)


def _prompts_header(text: str, path: Path, columns: Columns) -> Header:
    def is_header(line: Header) -> bool:
        # A row of data may hold the word "question" too.
        is_data = line.under_title and any(map(IS_DATA.fullmatch, line.cells))
        return columns.are_among(line.cells) and not is_data

    if header := find_header(text, is_header, TITLE_LINES):
        return header
    first = find_header(text, lambda line: not line.under_title, TITLE_LINES)
    raise SpecdecError(
        f"{path}, line {first.line if first else 1}: no header names a column "
        f"{columns.chosen or 'prompt'!r}. "
        "Add that line, or name the prompts' column with data.column."
    )


def _value(name: str, cell: str | None, where: str) -> Any:
    """A list of turns or of messages stands in a cell as JSON, or as Python or NumPy prints it."""
    if cell is None or not cell.strip():
        return None
    is_list = plain_name(name) in LIST_FIELDS and cell.lstrip().startswith("[")
    if not (is_list or (plain_name(name) == "prompt" and OPENS_CHAT.match(cell))):
        return cell
    text = ITEM_END.sub(lambda item: item[1] + ("," if item[2] else ""), cell.strip())
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise SpecdecError(f"{where} has a list in {name!r} that cannot be read. Write it as JSON.")
