"""Reads cost tables: those that specdec saved, those that ship, and those written by hand."""

import os
from pathlib import Path
from typing import Any

from specdec.costs.csv_table import from_csv
from specdec.costs.curves import ANY_DRAFTER, read_curve, read_curves
from specdec.costs.estimates import estimated_fields
from specdec.errors import SpecdecError, first_line
from specdec.store.formats import Fields, FileFormat, filling
from specdec.text.encodings import read_text
from specdec.text.parsers import parse_json, parse_yaml

KINDS = ("measured", "foreign", "published", "estimate", "written")
FLAGS = ("buckets", "whole_rounds", "relative")
DEFAULTS = {"key": {}, "draft_ms": {}, "draft_batch_factor": {}, "catch_up_ms": {}, "note": ""}
KEYS = {"verify_ms", "roofline", "model", "kind", *DEFAULTS, *FLAGS}
MAX_BYTES, MAX_YAML_BYTES = 16 << 20, 256 << 10  # PyYAML reads under a megabyte a second
HOPEFUL = "A roofline tends to overstate a speed-up. docs/hardware.md says by how much."
SHIPPED = Path(__file__).with_name("tables")


def _with_kind(data: Fields) -> Fields:
    return {"kind": "measured" if "key" in data else "written"} | data


FORMAT = FileFormat(2, [_with_kind, filling(**DEFAULTS, **dict.fromkeys(FLAGS, False))])


def read_fields(path: str | os.PathLike[str]) -> Fields:
    """The arguments of `CostTable`."""
    file = Path(path)
    names = sorted(table.stem for table in SHIPPED.glob("*.yaml"))
    if str(path) in names and not file.is_file():
        file = SHIPPED / f"{path}.yaml"
    try:
        is_yaml = file.suffix.lower() in (".yaml", ".yml")
        text = read_text(file, MAX_YAML_BYTES if is_yaml else MAX_BYTES)
        if file.suffix.lower() in (".csv", ".tsv", ".txt"):
            data = from_csv(text)
        else:
            data = parse_yaml(text) if is_yaml else parse_json(text)
        if not isinstance(data, dict):
            raise ValueError("it holds no mapping of names to values")
        # One that was written by hand need not give a version.
        return _checked(FORMAT.parse({"format_version": 1} | data, "it", "Leave that out."))
    except FileNotFoundError:
        raise SpecdecError(
            f"Cannot read the cost table {path}: there is no such file. "
            f"Give one, or choose from: {', '.join(names)}."
        ) from None
    except Exception as error:  # a hand-written table can have any shape
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise SpecdecError(
            f"Cannot read the cost table {path}: {cause.rstrip('.')}. "
            "See docs/costs.md, or make one with `specdec tune`."
        ) from error


def _checked(data: Fields) -> Fields:
    kind = data["kind"]
    if kind not in KINDS:
        raise ValueError(f"its kind must be one of {', '.join(KINDS)}")
    if kind != "measured" and (unknown := data.keys() - KEYS):
        raise ValueError(f"it has the unknown key {min(map(str, unknown))!r}")
    flags = {name: data[name] for name in FLAGS}
    if not all(isinstance(flag, bool) for flag in flags.values()):
        raise ValueError(f"{', '.join(flags)} must be true or false")

    if "roofline" in data and "verify_ms" in data:
        raise ValueError("it has both verify_ms and a roofline. Keep one")
    if "roofline" in data:
        estimated = estimated_fields(data["roofline"])
        if data["draft_ms"] and "draft_ms" in estimated:
            raise ValueError("it has both draft_ms and a roofline's drafter. Keep one")
        data, kind = data | estimated | {"note": data["note"] or HOPEFUL}, estimated["kind"]
    verify = read_curves(data["verify_ms"])
    if kind != "measured" and not flags["buckets"] and any(1 not in c for c in verify.values()):
        raise ValueError("it has no time for 1 row, which is a plain step")
    drafts = _by_drafter(data["draft_ms"])
    if drafts and flags["whole_rounds"]:
        raise ValueError("whole rounds include their drafting, so draft_ms would count it twice")
    return {
        "key": dict(data["key"]) | ({"model": str(data["model"])} if "model" in data else {}),
        "verify_ms": verify,
        "draft_ms": {str(name): read_curves(c, allows_zero=True) for name, c in drafts.items()},
        "draft_batch_factor": {
            name: read_curve(c) for name, c in data["draft_batch_factor"].items()
        },
        "catch_up_ms": {
            str(name): read_curve(c, allows_zero=True)
            for name, c in _by_drafter(data["catch_up_ms"]).items()
        },
        "kind": kind,
        "note": str(data["note"] or ""),
        **flags,
    }


def _by_drafter(curves: Any) -> dict[Any, Any]:
    """One curve alone is for any drafter."""
    curves = curves or {}
    if not isinstance(curves, dict):
        raise ValueError("draft_ms and catch_up_ms must map sizes to times, as in {1: 2, 8: 16}")
    return {ANY_DRAFTER: curves} if curves and all(str(n).isdigit() for n in curves) else curves
