"""The cost table, and the prices that are read from it."""

import bisect
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specdec.costs.curves import ANY_DRAFTER, Curves
from specdec.costs.reading import FORMAT, read_fields
from specdec.errors import SpecdecError

log = logging.getLogger(__name__)

CACHED_PRICES = 100_000


@dataclass(frozen=True)
class CostTable:
    """The milliseconds that verifying and drafting take on one machine.

    `verify_ms` is `{context length: {rows: milliseconds}}`, and `draft_ms` has such curves by width
    for each drafter. `note` is a remark to print with results. `tune` measures a table, and `load`
    reads one.
    """

    key: dict[str, Any]  # the machine, kernels and model that it was measured on
    verify_ms: Curves
    draft_ms: dict[str, Curves] = field(default_factory=dict)  # by the drafter's cost_key
    # {drafter: {sequences: the time to draft for them together, over the time for one}}
    draft_batch_factor: dict[str, dict[int, float]] = field(default_factory=dict)
    kind: str = "measured"  # any other kind is hypothetical
    note: str = ""
    buckets: bool = False  # a pass is padded to the next row count in the table
    whole_rounds: bool = False  # `verify_ms` includes the drafting
    relative: bool = False  # its unit is not a millisecond
    # {drafter: {rows: what reading them adds to its next draft}}
    catch_up_ms: dict[str, dict[int, float]] = field(default_factory=dict)

    @property
    def step_ms(self) -> float:
        """The time of a plain step, at the table's shortest context."""
        return TablePrices(self, {}, {}).verify(1, 0)

    def prices(self, drafter: str) -> "TablePrices":
        """The `Prices` for the drafter with this `cost_key`."""
        if self.whole_rounds:
            return WholeRoundPrices(self, {}, {})
        name = drafter if drafter in self.draft_ms else ANY_DRAFTER
        if name not in self.draft_ms:
            raise SpecdecError(
                f"The cost table has no prices for the drafter {drafter!r}. "
                "Run `specdec tune` with that drafter."
            )
        factors = self.draft_batch_factor.get(name, {1: 1.0})
        return TablePrices(self, self.draft_ms[name], factors, self._catch_up(drafter))

    def _catch_up(self, drafter: str) -> dict[int, float]:
        return self.catch_up_ms.get(drafter) or self.catch_up_ms.get(ANY_DRAFTER, {})

    def with_drafter(self, drafter: str, measure: Callable[[], "CostTable"]) -> "CostTable":
        """Adds prices for the drafter to a hypothetical table that lacks them.

        The drafter costs the same share of a plain step as in the table that `measure` returns.
        """
        is_priced = self.whole_rounds or drafter in self.draft_ms or ANY_DRAFTER in self.draft_ms
        if is_priced or self.kind == "measured":
            return self
        if self.draft_ms and self.kind == "written":
            log.warning(
                "The cost table does not price %r, so this machine's share is used.", drafter
            )
        measured = measure()
        scale = self.step_ms / measured.step_ms

        def scaled(curve: dict[int, float]) -> dict[int, float]:
            return {size: ms * scale for size, ms in curve.items()}

        curves = measured.draft_ms.get(drafter) or measured.draft_ms[ANY_DRAFTER]
        return self.with_prices(
            drafter,
            {length: scaled(curve) for length, curve in curves.items()},
            measured.draft_batch_factor.get(drafter, {1: 1.0}),
            self._catch_up(drafter) or scaled(measured._catch_up(drafter)),
        )

    def with_prices(
        self, drafter: str, draft_ms: Curves, factors: dict[int, float], catch_up: dict[int, float]
    ) -> "CostTable":
        return replace(
            self,
            draft_ms=self.draft_ms | {drafter: draft_ms},
            draft_batch_factor=self.draft_batch_factor | {drafter: factors},
            catch_up_ms=self.catch_up_ms | ({drafter: catch_up} if catch_up else {}),
        )

    def as_foreign(self) -> "CostTable":
        """The same prices, for a live run on another machine or model."""
        return replace(self, kind="foreign") if self.kind == "measured" else self

    def check_fits(self, key: Mapping[str, Any]) -> None:
        if self.kind != "measured":
            return
        wanted: dict[str, Any] = {"rows": None, **key}
        for name, value in wanted.items():
            if name == "kernel_version" and self.key.get(name) in range(1, value):
                _warn_of_older_kernels()  # a saved run must still repeat after an upgrade
            elif self.key.get(name) != value:
                raise SpecdecError(
                    f"The cost table was measured with {name}={self.key.get(name)!r}, but this run "
                    f"has {value!r}. Leave it out, run `specdec tune`, or set foreign_costs=true."
                )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, which `load` reads."""
        FORMAT.write(Path(path), vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "CostTable":
        """Reads a JSON, YAML or CSV file, or the table that ships under that name."""
        return cls(**read_fields(path))


class TablePrices:
    """Reads a table: straight lines between its points, and a warning once beyond them."""

    whole_rounds = False

    def __init__(
        self,
        table: CostTable,
        draft_ms: Curves,
        batch_factor: dict[int, float],
        catch_up_ms: dict[int, float] | None = None,
    ) -> None:
        self._catch_up = {0: 0.0, **(catch_up_ms or {})}
        self._table, self._draft_ms, self._batch_factor = table, draft_ms, batch_factor
        self._buckets = sorted({rows for curve in table.verify_ms.values() for rows in curve})
        self.extrapolated = False
        # A gate repeats its look-ups.
        self.verify = functools.lru_cache(CACHED_PRICES)(self._verify)
        self.draft = functools.lru_cache(CACHED_PRICES)(self._draft)

    def _verify(self, rows: int, context: int) -> float:
        if self._table.buckets:
            largest = self._buckets[-1]
            several_passes = math.ceil(rows / largest) * largest
            rows = next((size for size in self._buckets if size >= rows), several_passes)
        return self._look_up(self._table.verify_ms, rows, context)

    def _draft(self, width: int, context: int, sequences: int = 1) -> float:
        if not width:
            return 0.0
        factor = self._along(self._batch_factor, sequences, "sequences")
        return self._look_up(self._draft_ms, width, context) * factor

    def catch_up(self, rows: int) -> float:
        """The cost of reading missed rows. Past the table it follows the last segment's slope,
        which is flat for a drafter that reads only so many."""
        curve = self._catch_up
        sizes = sorted(curve)
        if rows <= sizes[-1] or len(sizes) == 1:
            return _between(sizes, curve.__getitem__, min(rows, sizes[-1]))
        before, last = sizes[-2:]
        return curve[last] + max(0.0, curve[last] - curve[before]) * (rows - last) / (last - before)

    def _along(self, curve: dict[int, float], size: int, unit: str) -> float:
        sizes = sorted(curve)
        if size <= sizes[-1]:
            return _between(sizes, curve.__getitem__, size)
        self._flag(f"{size} {unit}", f"{sizes[-1]}")
        return curve[sizes[-1]] * size / sizes[-1]

    def _look_up(self, curves: Curves, size: int, length: int) -> float:
        def at(measured: int) -> float:
            return self._along(curves[measured], size, "rows")

        lengths = sorted(curves)
        first, last = lengths[0], lengths[-1]
        if length <= last or last == 0:  # a context of 0 stands for any
            return _between(lengths, at, min(length, last))
        self._flag(f"a context of {length}", f"{last}")
        slope = (at(last) - at(first)) / (last - first) if last > first else 0.0
        return at(last) + max(slope, 0.0) * (length - last)

    def _flag(self, asked: str, measured: str) -> None:
        if not self.extrapolated and self._table.kind == "measured":
            log.warning("Costs for %s are extrapolated: the table ends at %s.", asked, measured)
        self.extrapolated = True


class WholeRoundPrices(TablePrices):
    """Splits a round's price so that the parts add up to it. The split is not known, so drafting
    takes all that a second row adds: a draft that is then not verified is never free."""

    whole_rounds = True

    def _verify(self, rows: int, context: int) -> float:
        return super()._verify(rows, context) - self.draft(rows - 1, context)

    def _draft(self, width: int, context: int, sequences: int = 1) -> float:
        if not width:
            return 0.0
        return max(0.0, super()._verify(2, context) - super()._verify(1, context))


def _between(points: list[int], value: Callable[[int], float], x: int) -> float:
    i = bisect.bisect_left(points, x)
    if i == 0 or points[i] == x:
        return value(points[i])
    share = (x - points[i - 1]) / (points[i] - points[i - 1])
    return (1 - share) * value(points[i - 1]) + share * value(points[i])


@functools.cache
def _warn_of_older_kernels() -> None:
    log.warning("The cost table is from older kernels, so its times may be off.")
