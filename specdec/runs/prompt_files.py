"""From a file of prompts to its rows, whatever program saved it."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from specdec.errors import SpecdecError, first_line
from specdec.runs.prompt_csv import TITLE_LINES, csv_rows
from specdec.runs.prompt_rows import MOST_BYTES, Columns, Row, check_count, limited, without_padding

MOST_LEVELS = 100  # of nesting
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OTHER_PROGRAMS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"{\\rtf")  # Office, PDF, RTF


def file_rows(path: Path, columns: Columns) -> Iterator[Row]:
    data, suffix = _read_bytes(path), Path(path.name.lower().removesuffix(".gz")).suffix
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return limited(_parquet_rows(data, path, columns), path)
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if suffix in JSON_SUFFIXES or _is_json(text):
        return _json_rows(text, path)
    if suffix in (".csv", ".tsv", ".tab"):
        return limited(csv_rows(text, path, columns), path)
    return _text_rows(text, path, columns)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            too_big = os.fstat(file.fileno()).st_size > MOST_BYTES
            data = b"" if too_big else file.read(MOST_BYTES + 1)  # a pipe has no size
    except OSError as error:
        is_hub_name = len(path.parts) == 2 and not path.suffix
        hub = " A hub data set goes in data.name." if is_hub_name else ""
        raise SpecdecError(f"Cannot read {path}: {error.strerror}. Check data.path.{hub}") from None
    if data.startswith(b"\x1f\x8b") and len(data) <= MOST_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise SpecdecError(f"{path} is damaged ({first_line(error)}). Copy it again.") from None
    if too_big or len(data) > MOST_BYTES:
        raise SpecdecError(f"{path} is over {MOST_BYTES >> 20} MB. Split it, or take a sample.")
    return data


def _decode(data: bytes, path: Path) -> str:
    encoding = json.detect_encoding(data)
    if data.startswith(OTHER_PROGRAMS) or (encoding == "utf-8" and b"\0" in data[:1024]):
        raise SpecdecError(f"{path} is not plain text. Save it as CSV, JSON Lines or Parquet.")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252, unless some of the file is plainly UTF-8 or UTF-16 and so is damaged.
        if encoding == "utf-8" and data.decode(errors="ignore").isascii():
            return data.decode("cp1252", errors="replace")
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecdecError(f"{path}, line {line} is not {encoding}. Save it as UTF-8.") from error


def _is_json(text: str) -> bool:
    """Whether it opens an object, or an array of objects. A prompt may start with a bracket too."""
    return "".join(text[:4096].split()).lstrip("\ufeff").startswith(('{"', '[{"'))


def _lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    # Not splitlines(): a prompt may hold characters that it takes for line ends.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            yield line, f"{path}, line {number}"


def _text_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    check_count(text.count("\n"), path)
    first = islice(io.StringIO(text[: 1 << 16]), TITLE_LINES)
    if any("\t" in line and columns.are_among(line.split("\t")) for line in first):  # from Excel
        return limited(csv_rows(text, path, columns), path)
    return (({columns.chosen or "prompt": line}, where) for line, where in _lines(text, path))


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    start = text.lstrip().partition("\n")[0].strip()
    if start.startswith("[") or start == "{" or (start[:1] == "{" and start.endswith("[")):
        whole = _parse(text, str(path), "Write one array of objects.")
    elif "\n" not in text.strip() and start:
        whole = _parse(start, next(_lines(text, path))[1], "Write one object a line.")
    else:
        for line, where in _lines(text, path):
            yield _shallow(_parse(line, where, "Write one object a line."), where), where
        return
    if isinstance(whole, dict) and not Columns().are_among(whole):
        lists = [value for value in whole.values() if isinstance(value, list)]
        if len(lists) == 1 and whole.keys() & {"data", "rows", "prompts", "examples", "items"}:
            whole = lists[0]
    if not isinstance(whole, list):
        where = next(_lines(text, path))[1]
        yield _shallow(whole, where), where
        return
    for number, item in enumerate(whole, start=1):
        where = f"{path}, item {number}"
        yield {"prompt": item} if isinstance(item, str) else _shallow(item, where), where


def _parse(text: str, where: str, advice: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        cause = first_line(error) if "\n" in text else getattr(error, "msg", first_line(error))
        raise SpecdecError(f"{where} is not JSON ({cause}). {advice}") from error


def _shallow(row: Any, where: str) -> Any:
    level = [row]
    for _ in range(MOST_LEVELS + 1):
        level = [value for value in level if isinstance(value, dict | list)]
        if not level:
            return row
        level = [
            x for value in level for x in (value.values() if isinstance(value, dict) else value)
        ]
    raise _too_deep(where)


def _too_deep(where: str) -> SpecdecError:
    return SpecdecError(f"{where} is nested over {MOST_LEVELS} levels deep. Flatten it.")


def _parquet_rows(data: bytes, path: Path, columns: Columns) -> Iterator[Row]:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_count(file.metadata.num_rows, path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > 4 * MOST_BYTES:
            raise SpecdecError(f"{path} expands to over {MOST_BYTES >> 18:,} MB. Take a sample.")
        batches = file.iter_batches(32, columns=columns.read_from(file.schema_arrow))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            if any(value is not None for value in row.values()):
                yield without_padding(row), f"{path}, row {number}"
    except (pa.ArrowException, OSError) as error:
        raise SpecdecError(
            f"{path} is not whole Parquet ({first_line(error)}). Save it again."
        ) from error
