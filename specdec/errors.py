"""The error for bad input."""

import math


class SpecdecError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 200 else text[:197] + "..."


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        allowed = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise SpecdecError(f"{name} must be a whole number {allowed}, not {value!r}.")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise SpecdecError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
