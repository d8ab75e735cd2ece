"""Reads cost tables: those that specdec saved, those that ship, and those written by hand."""

import csv
import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from specdec.costs.roofline import roofline
from specdec.costs.spreadsheet import from_csv, whole_number
from specdec.costs.table import ANY_DRAFTER, KINDS, CostTable, Curves
from specdec.errors import SpecdecError, first_line

NEWEST_FORMAT = 2
MOST_BYTES, MOST_YAML_BYTES = 16 << 20, 256 << 10  # PyYAML reads under a megabyte a second
SHIPPED = Path(__file__).with_name("tables")
KEYS = {"format_version", "roofline", *(field.name for field in fields(CostTable))}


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
            return _from_mapping(from_csv(text))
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
    return {whole_number(context, 0): _curve(curve, zero) for context, curve in data.items()}


def _curve(data: Mapping[Any, Any], zero: bool = False) -> dict[int, float]:
    curve = {whole_number(size, 1): float(value) for size, value in data.items()}
    if not curve:
        raise ValueError("a curve is empty")
    if not all(0 < value < math.inf or (zero and value == 0) for value in curve.values()):
        raise ValueError("its times must be above 0")
    return curve
