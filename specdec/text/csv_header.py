"""Finds the header and the delimiter of a CSV or TSV file, which may begin with a title."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a file of one column may leave its commas unquoted


@dataclass(frozen=True)
class Header:
    line: int  # counted from 1
    delimiter: str
    cells: list[str]
    under_title: bool  # whether any text comes before it


def find_header(
    text: str, is_header: Callable[[Header], bool], max_lines: int | None = None
) -> Header | None:
    """The first line that `is_header` takes, split by the delimiter that gives the most cells."""
    title, under_title = None, False
    for number, line in enumerate(islice(io.StringIO(text), max_lines), start=1):
        line = line.lstrip("\ufeff")
        if not line.strip(DELIMITERS + " \n"):
            continue
        splits = []
        for delimiter in (NO_DELIMITER, *DELIMITERS):
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            splits.append(Header(number, delimiter, cells, under_title))
        header = max(filter(is_header, splits), key=lambda split: len(split.cells), default=None)
        if title:
            return header or title
        if header and sum(bool(cell.strip()) for cell in header.cells) > 1:
            return header
        # A lone column's name, such as "Prompt", is a title if the next line is a header too.
        title, under_title = header, True
    return title
