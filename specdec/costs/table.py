"""The cost table and its file."""

import bisect
import functools
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.files import write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOST_BYTES = 16 << 20

Curves = dict[int, dict[int, float]]  # {context length: {rows or width: milliseconds}}


@dataclass(frozen=True)
class CostTable:
    key: dict[str, Any]  # the machine, kernels and model that it was measured on
    verify_ms: Curves
    draft_ms: dict[str, Curves] = field(default_factory=dict)  # by the drafter's cost_key
    # {drafter: {sequences: the time to draft for them together, over the time for one}}
    draft_batch_factor: dict[str, dict[int, float]] = field(default_factory=dict)

    def prices(self, drafter: str) -> "TablePrices":
        if drafter not in self.draft_ms:
            raise SpecdecError(
                f"The cost table has no prices for the drafter {drafter!r}. "
                "Run `specdec tune` with that drafter."
            )
        factors = self.draft_batch_factor.get(drafter, {1: 1.0})
        return TablePrices(self.verify_ms, self.draft_ms[drafter], factors)

    def check_fits(self, key: Mapping[str, Any]) -> None:
        for name, value in key.items():
            if name == "kernel_version" and self.key.get(name) in range(1, value):
                _warn_of_older_kernels()  # a saved run must still repeat after an upgrade
            elif self.key.get(name) != value:
                raise SpecdecError(
                    f"The cost table was measured with {name}={self.key.get(name)!r}, but this run "
                    f"has {value!r}. Leave the table out, or run `specdec tune`."
                )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), {"format_version": FORMAT_VERSION, **vars(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "CostTable":
        try:
            if os.path.getsize(path) > MOST_BYTES:
                raise ValueError(f"it is over {MOST_BYTES >> 20} MB")
            data = json.loads(Path(path).read_bytes())  # detects UTF-16 and a byte-order mark
            if data["format_version"] != FORMAT_VERSION:
                raise ValueError(f"format {data['format_version']!r} needs a newer specdec")
            drafts = {name: _read_curves(c) for name, c in data.get("draft_ms", {}).items()}
            factors = {
                name: _read_curve(c) for name, c in data.get("draft_batch_factor", {}).items()
            }
            return cls(dict(data["key"]), _read_curves(data["verify_ms"]), drafts, factors)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise SpecdecError(
                f"Cannot read the cost table {path}: {cause}. Make one with `specdec tune`."
            ) from error


class TablePrices:
    """Reads a table: straight lines between its points, and a warning once beyond them."""

    def __init__(self, verify_ms: Curves, draft_ms: Curves, batch_factor: dict[int, float]) -> None:
        self._verify_ms, self._draft_ms, self._batch_factor = verify_ms, draft_ms, batch_factor
        self.extrapolated = False

    def verify(self, rows: int, context: int) -> float:
        return self._look_up(self._verify_ms, rows, context)

    def draft(self, width: int, context: int, sequences: int = 1) -> float:
        if not width:
            return 0.0
        factor = self._along(self._batch_factor, sequences, "sequences")
        return self._look_up(self._draft_ms, width, context) * factor

    def _along(self, curve: dict[int, float], size: int, unit: str) -> float:
        sizes = sorted(curve)
        if size <= sizes[-1]:
            return _between(sizes, curve.__getitem__, size)
        self._flag(f"{size} {unit}", f"{sizes[-1]}")
        return curve[sizes[-1]] * size / sizes[-1]

    def _look_up(self, curves: Curves, size: int, context: int) -> float:
        def at(measured: int) -> float:
            return self._along(curves[measured], size, "rows")

        contexts = sorted(curves)
        first, last = contexts[0], contexts[-1]
        if context <= last:
            return _between(contexts, at, context)
        self._flag(f"a context of {context}", f"{last}")
        slope = (at(last) - at(first)) / (last - first) if last > first else 0.0
        return at(last) + max(slope, 0.0) * (context - last)

    def _flag(self, asked: str, measured: str) -> None:
        if not self.extrapolated:
            log.warning("Costs for %s are extrapolated: the table ends at %s.", asked, measured)
        self.extrapolated = True


def _between(points: list[int], value: Callable[[int], float], x: int) -> float:
    i = bisect.bisect_left(points, x)
    if i == 0 or points[i] == x:
        return value(points[i])
    share = (x - points[i - 1]) / (points[i] - points[i - 1])
    return (1 - share) * value(points[i - 1]) + share * value(points[i])


def _read_curves(data: Mapping[str, Mapping[str, float]]) -> Curves:
    if not data:
        raise ValueError("it has no context lengths")
    return {int(context): _read_curve(curve) for context, curve in data.items()}


def _read_curve(data: Mapping[str, float]) -> dict[int, float]:
    curve = {int(size): float(value) for size, value in data.items()}
    if not curve:
        raise ValueError("a curve is empty")
    if not all(size >= 1 and 0 < value < math.inf for size, value in curve.items()):
        raise ValueError("rows and times must be above 0")
    return curve


@functools.cache
def _warn_of_older_kernels() -> None:
    log.warning("The cost table is from older kernels, so its times may be off.")
