"""A cost table's curves, and reading them from a file's mappings."""

import math
from collections.abc import Mapping
from typing import Any

Curves = dict[int, dict[int, float]]  # {context length: {rows or width: milliseconds}}


def read_curves(data: Mapping[Any, Any], allows_zero: bool = False) -> Curves:
    """By context length, or one curve for any."""
    if not data:
        raise ValueError("a curve is empty")
    if not any(isinstance(value, dict) for value in data.values()):
        data = {0: data}
    return {whole_number(context, 0): read_curve(own, allows_zero) for context, own in data.items()}


def read_curve(data: Mapping[Any, Any], allows_zero: bool = False) -> dict[int, float]:
    curve = {whole_number(size, 1): float(value) for size, value in data.items()}
    if not curve:
        raise ValueError("a curve is empty")
    if not all(0 < value < math.inf or (allows_zero and value == 0) for value in curve.values()):
        raise ValueError("its times must be above 0")
    return curve


def whole_number(value: Any, low: int) -> int:
    if float(value) < low or not float(value).is_integer():
        raise ValueError(f"rows and contexts must be whole numbers above 0, not {value}")
    return int(float(value))
