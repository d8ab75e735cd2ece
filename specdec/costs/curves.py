"""A cost table's curves, and reading them from a file's mappings."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Curves = dict[int, dict[int, float]]  # {context length: {rows or width: milliseconds}}
ANY_DRAFTER = "any"  # prices under this name are for every drafter
MAX_SIZE = 1 << 30  # rows, widths and context lengths go up to this


def read_curves(data: Any, allows_zero: bool = False) -> Curves:
    """Reads curves by context length, or one curve for any."""
    if not any(isinstance(value, dict) for value in _by_size(data, 0).values()):
        data = {0: data}
    return {length: read_curve(curve, allows_zero) for length, curve in _by_size(data, 0).items()}


def read_curve(data: Any, allows_zero: bool = False) -> dict[int, float]:
    curve = {size: _number(value) for size, value in _by_size(data, 1).items()}
    if not all(0 < value < math.inf or (allows_zero and value == 0) for value in curve.values()):
        raise ValueError("its times must be above 0")
    return curve


def whole_number(value: Any, low: int) -> int:
    if not low <= (number := _number(value)) <= MAX_SIZE or not number.is_integer():
        raise ValueError(
            f"rows and contexts must be whole numbers from 1 to {MAX_SIZE:,}, not {value}"
        )
    return int(number)


def _by_size(data: Any, low: int) -> dict[int, Any]:
    if not isinstance(data, Mapping):
        raise ValueError("a curve must map rows to times, as in {1: 20, 4: 24}")
    if not data:
        raise ValueError("a curve is empty")
    found = {}
    for key, value in data.items():
        if (size := whole_number(key, low)) in found:
            raise ValueError(f"a curve gives {size} a second time")
        found[size] = value
    return found


def _number(value: Any) -> float:
    if value is None:
        raise ValueError("a time is missing. Write decimals with a point, not a comma")
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError):
            return float(value)
    raise ValueError(f"{str(value)[:20]!r} is no number")
