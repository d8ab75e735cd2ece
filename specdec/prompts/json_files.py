"""Prompts' rows from JSON Lines, and from a whole JSON or YAML document."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.rows import ID_FIELDS, LIST_FIELDS, Columns, Row, plain_name
from specdec.text.parsers import parse_json, parse_yaml

MAX_LEVELS = 100  # a row may be nested this deep
WRAPPERS = ("data", "rows", "prompts", "examples", "items")  # keys that may hold all the rows


def numbered_lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    # Not splitlines(): a prompt may hold characters that it takes for line ends.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            yield line, f"{path}, line {number}"


def json_rows(text: str, path: Path, columns: Columns, by_lines: bool) -> Iterator[Row]:
    """`by_lines` is whether the file's name says that each line is one row."""
    start, where = next(numbered_lines(text, path), ("", ""))
    if start.startswith("[") or start == "{" or (start[:1] == "{" and start.endswith("[")):
        whole, by_lines = _parse(text, str(path), "Write one array of objects."), False
    elif start and "\n" not in text.strip():
        whole = _parse(start, where, "Write one object a line.")
    else:
        for line, where in numbered_lines(text, path):
            yield _shallow(_parse(line, where, "Write one object a line."), where), where
        return
    yield from _document_rows(whole, path, where, columns, by_lines)


def yaml_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    try:
        whole = parse_yaml(text)
    except ValueError as error:
        raise SpecdecError(
            f"Cannot read {path}: {first_line(error)}. Or save the prompts as JSON Lines."
        ) from None
    return _document_rows([] if whole is None else whole, path, str(path), columns, False)


def _document_rows(
    whole: Any, path: Path, where: str, columns: Columns, by_lines: bool
) -> Iterator[Row]:
    if isinstance(whole, dict):
        lists = [key for key, value in whole.items() if isinstance(value, list)]
        if len(lists) == 1 and lists[0] in WRAPPERS and not Columns().are_among(whole):
            whole = whole[lists[0]]
        elif any(columns.are_among([key]) for key in whole):
            whole = _transposed(whole, path, columns, by_lines)
    if not isinstance(whole, list):
        yield _shallow(whole, where), where
        return
    for number, item in enumerate(whole, start=1):
        where = f"{path}, item {number}"
        is_text = isinstance(item, str)
        yield {columns.chosen or "prompt": item} if is_text else _shallow(item, where), where


def _transposed(table: dict[str, Any], path: Path, columns: Columns, by_lines: bool) -> Any:
    """The rows of an object that holds columns, as pandas writes them, or else that object."""
    name = next(key for key in table if columns.are_among([key]))
    prompts = table[name]
    indexes = {frozenset(column) if isinstance(column, dict) else None for column in table.values()}
    if len(indexes) == 1 and None not in indexes and all(str(key).isdigit() for key in prompts):
        return [{key: column[index] for key, column in table.items()} for index in prompts]
    if not isinstance(prompts, list) or not prompts:
        return table

    labels = [
        column for key, column in table.items() if plain_name(key) in (*ID_FIELDS, "category")
    ]
    if not any(isinstance(label, list) for label in labels):
        holds_turns = plain_name(name) in LIST_FIELDS and not isinstance(prompts[0], list)
        if labels or by_lines or holds_turns or isinstance(prompts[0], dict):
            return table
    lengths = {len(column) if isinstance(column, list) else None for column in table.values()}
    if len(lengths) > 1 or len(table) == 1 < len(prompts):
        raise SpecdecError(
            f"{path} has a list in {name!r}, which may be prompts or the turns of one. "
            'Write an array of prompts, or name the list "turns".'
        )
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def _parse(text: str, where: str, advice: str) -> Any:
    try:
        return parse_json(text)
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        cause = first_line(error) if "\n" in text else getattr(error, "msg", first_line(error))
        raise SpecdecError(f"{where} is not JSON ({cause}). {advice}") from error


def _shallow(row: Any, where: str) -> Any:
    level = [row]
    for _ in range(MAX_LEVELS + 1):
        level = [value for value in level if isinstance(value, dict | list)]
        if not level:
            return row
        level = [
            x for value in level for x in (value.values() if isinstance(value, dict) else value)
        ]
    raise _too_deep(where)


def _too_deep(where: str) -> SpecdecError:
    return SpecdecError(f"{where} is nested over {MAX_LEVELS} levels deep. Flatten it.")
