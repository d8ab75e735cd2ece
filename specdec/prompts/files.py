"""From a file of prompts to its rows, whatever program saved it."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from specdec.errors import SpecdecError, first_line
from specdec.prompts.csv_files import TITLE_LINES, csv_rows, opening_header
from specdec.prompts.json_files import json_rows, numbered_lines, yaml_rows
from specdec.prompts.rows import MAX_BYTES, Columns, Row, check_count, limited, without_padding
from specdec.text.encodings import decode

JSON_LINES = (".jsonl", ".ndjson")
OPENS_JSON = ('{"', '[{"', '["', "{'", "[{'")  # the last two are Python's, and get JSON's error
OPENS_YAML = re.compile(r"\s*(?:---\s+)?(?:- +(\w+): .*\n(?:- +\1|  +\w+):|(\w+):\n\s*- )")
OPENS_MARKUP = ("{\\rtf", "<?xml", "<!doctype html")
OTHER_FORMATS = (".xml", ".html", ".htm", ".toml", ".ini")


def file_rows(path: Path, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    data = _read_bytes(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return limited(_parquet_rows(data, path, columns), path)
    text = _text(data, path, encoding)
    if suffix in OTHER_FORMATS or text[:20].lower().startswith(OPENS_MARKUP):
        raise SpecdecError(f"{path} is not plain text. Save it as CSV, JSON Lines or Parquet.")
    if suffix in (".yaml", ".yml"):
        return yaml_rows(text, path, columns)
    if suffix in (".json", *JSON_LINES) or "".join(text[:4096].split()).startswith(OPENS_JSON):
        return json_rows(text, path, columns, by_lines=suffix in JSON_LINES)
    if suffix in (".csv", ".tsv", ".tab"):
        return limited(csv_rows(text, path, columns), path)
    return _text_rows(text, path, columns)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_big else file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        is_hub_name = len(path.parts) == 2 and not path.suffix
        hub = " A hub data set goes in data.name." if is_hub_name else ""
        raise SpecdecError(f"Cannot read {path}: {error.strerror}. Check data.path.{hub}") from None
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise SpecdecError(f"{path} is damaged ({first_line(error)}). Copy it again.") from None
    if too_big or len(data) > MAX_BYTES:
        raise SpecdecError(f"{path} is over {MAX_BYTES >> 20} MB. Split it, or take a sample.")
    return data


def _text(data: bytes, path: Path, encoding: str | None) -> str:
    try:
        text = decode(data, path, encoding, "give data.encoding=")
    except LookupError:
        raise SpecdecError(
            f"Unknown data.encoding {encoding!r}. Give one such as utf-8, cp1250 or gb18030."
        ) from None
    except ValueError as error:
        raise SpecdecError(
            f"Cannot read {path}: {error}. "
            "Save it as CSV, JSON Lines or Parquet, or give its data.encoding=."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def _text_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    """A prompt a line, unless the text shows that the file's name is wrong."""
    check_count(text.count("\n"), path)
    start = text[: 1 << 16]
    header = opening_header(start, columns)
    first = islice(io.StringIO(start), TITLE_LINES)
    from_excel = any("\t" in line and columns.are_among(line.split("\t")) for line in first)
    if from_excel or (header and len(header.cells) > 1):
        return limited(csv_rows(text, path, columns), path)
    if header:
        raise SpecdecError(
            f"{path}, line {header.line} may be a header or a prompt. "
            "Remove it, or give the file a name that ends in .csv."
        )
    if OPENS_YAML.match(start):
        raise SpecdecError(
            f"{path} may be YAML or a prompt a line. End its name in .yaml, or save it as CSV."
        )
    name = columns.chosen or "prompt"
    return (({name: line}, where) for line, where in numbered_lines(text, path))


def _parquet_rows(data: bytes, path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow as pa  # it is slow to import, and every command imports this file
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_count(file.metadata.num_rows, path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > 4 * MAX_BYTES:
            raise SpecdecError(f"{path} expands to over {MAX_BYTES >> 18:,} MB. Take a sample.")
        batches = file.iter_batches(32, columns=columns.read_from(file.schema_arrow))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            if any(value is not None for value in row.values()):
                yield without_padding(row), f"{path}, row {number}"
    except (pa.ArrowException, OSError) as error:
        raise SpecdecError(
            f"{path} is not whole Parquet ({first_line(error)}). Save it again."
        ) from error
