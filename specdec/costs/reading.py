"""Reads cost tables: those that specdec saved, those that ship, and those written by hand."""

import csv
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from specdec.costs.roofline import roofline
from specdec.costs.table import ANY_DRAFTER, KINDS, CostTable, Curves
from specdec.errors import SpecdecError, first_line

NEWEST_FORMAT = 2
MOST_BYTES, MOST_YAML_BYTES = 16 << 20, 256 << 10  # PyYAML reads under a megabyte a second
SHIPPED = Path(__file__).with_name("tables")
KEYS = {"format_version", "roofline", *(field.name for field in fields(CostTable))}
COLUMNS = ("rows", "verify_ms", "draft_ms", "context")


def read_table(path: str | os.PathLike[str]) -> CostTable:
    file, names = Path(path), sorted(table.stem for table in SHIPPED.glob("*.yaml"))
    if str(path) in names and not file.is_file():
        file = SHIPPED / f"{path}.yaml"
    try:
        is_yaml = file.suffix.lower() in (".yaml", ".yml")
        if file.stat().st_size > (most := MOST_YAML_BYTES if is_yaml else MOST_BYTES):
            raise ValueError(f"it is over {most >> 10:,} KB")
        text = _decode(file.read_bytes())
        if file.suffix.lower() in (".csv", ".tsv", ".txt"):
            return _from_mapping(_from_csv(text))
        return _from_mapping(yaml.safe_load(text) if is_yaml else json.loads(text))
    except FileNotFoundError:
        raise SpecdecError(
            f"Cannot read the cost table {path}: there is no such file. "
            f"Give one, or choose from: {', '.join(names)}."
        ) from None
    except (
        *(OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError),
        *(yaml.YAMLError, csv.Error),
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise SpecdecError(
            f"Cannot read the cost table {path}: {cause.rstrip('.')}. "
            "See docs/costs.md, or make one with `specdec tune`."
        ) from error


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-16, and a byte-order mark
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _from_mapping(data: Any) -> CostTable:
    if not isinstance(data, dict):
        raise ValueError("it holds no mapping of names to values")
    if data.get("format_version", 1) not in range(1, NEWEST_FORMAT + 1):
        raise ValueError(f"format {data['format_version']!r} needs a newer specdec")
    kind = data.get("kind", "measured" if "key" in data else "written")
    if kind not in KINDS:
        raise ValueError(f"its kind must be one of {', '.join(KINDS)}")
    if kind != "measured" and (unknown := data.keys() - KEYS):
        raise ValueError(f"it has the unknown key {min(map(str, unknown))!r}")
    flags = {name: data.get(name, False) for name in ("buckets", "whole_rounds", "relative")}
    if not all(isinstance(flag, bool) for flag in flags.values()):
        raise ValueError(f"{', '.join(flags)} must be true or false")

    if "roofline" in data:
        kind, verify = "estimate", _estimate(**data["roofline"])
    else:
        verify = _curves(data["verify_ms"])
    if kind != "measured" and not flags["buckets"] and any(1 not in c for c in verify.values()):
        raise ValueError("it has no time for 1 row, which is a plain step")
    drafts = data.get("draft_ms") or {}
    if drafts and all(str(name).isdigit() for name in drafts):
        drafts = {ANY_DRAFTER: drafts}
    if drafts and flags["whole_rounds"]:
        raise ValueError("whole rounds include their drafting, so draft_ms would count it twice")
    return CostTable(
        dict(data.get("key", {})),
        verify,
        {str(name): _curves(curves, zero=True) for name, curves in drafts.items()},
        {name: _curve(curve) for name, curve in data.get("draft_batch_factor", {}).items()},
        kind,
        str(data.get("note", "")),
        **flags,
    )


def _estimate(model: Any, bandwidth_gb_s: float, tflops: float, bits: float = 16) -> Curves:
    """`model` is a config, its file, its folder or its hub name."""
    if not isinstance(model, dict):
        place = Path(model).expanduser()
        if not place.exists():
            from specdec.target.checkpoint import download  # which loads MLX

            place = download(model, ["config.json"], lambda f: (f / "config.json").is_file())
        model = json.loads((place if place.is_file() else place / "config.json").read_bytes())
    return roofline(model, bandwidth_gb_s, tflops, bits)


def _curves(data: Mapping[Any, Any], zero: bool = False) -> Curves:
    """By context length, or one curve for any."""
    if not data:
        raise ValueError("a curve is empty")
    if not any(isinstance(value, dict) for value in data.values()):
        data = {0: data}
    return {_whole(context, 0): _curve(curve, zero) for context, curve in data.items()}


def _curve(data: Mapping[Any, Any], zero: bool = False) -> dict[int, float]:
    curve = {_whole(size, 1): float(value) for size, value in data.items()}
    if not curve:
        raise ValueError("a curve is empty")
    if not all(0 < value < math.inf or (zero and value == 0) for value in curve.values()):
        raise ValueError("its times must be above 0")
    return curve


def _whole(value: Any, low: int) -> int:
    if float(value) < low or not float(value).is_integer():
        raise ValueError(f"rows and contexts must be whole numbers above 0, not {value}")
    return int(float(value))


def _from_csv(text: str) -> dict[str, Any]:
    """A line's draft_ms is for the draft that makes that many rows: one token fewer."""
    lines = text.splitlines()
    for first, line in enumerate(lines):  # a title may come before the header
        for delimiter in ",;\t|":
            header = [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if {"rows", "verify_ms"} <= set(header):
                return _from_rows(
                    header, csv.reader(lines[first + 1 :], delimiter=delimiter), first
                )
    raise ValueError("no line names the columns rows and verify_ms")


def _column(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _from_rows(header: list[str], rows: Any, first: int) -> dict[str, Any]:
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    verify: Curves = {}
    draft: Curves = {}
    for line, cells in enumerate(rows, start=first + 2):
        row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
        if not "".join(cells).strip() or list(map(_column, cells)) == header or cells[0][:1] == "#":
            continue
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"line {line} has more cells than the header")
        needed = [
            name for name in COLUMNS if name in header and (name != "draft_ms" or row.get(name))
        ]
        values = {name: _number(row.get(name, ""), f"line {line}, {name}") for name in needed}
        context, count = _whole(values.get("context", 0), 0), _whole(values["rows"], 1)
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
        digits = digits.replace(marks[1], "")  # with both marks, the first parts the thousands
    if not re.fullmatch(r"-?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", digits):
        raise ValueError(f"{where} is {cell[:20]!r}, which is no number")
    return float(digits.replace(",", "."))
