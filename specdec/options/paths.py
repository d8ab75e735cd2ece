"""Saved options have ~ for the home folder, in those that hold paths. Text stays as it is."""

from collections.abc import Callable, Mapping
from typing import Any

from specdec.options.schema import kind_of
from specdec.store.home import full_path, short_path

WITH_PATHS = ("path", "path_or_value", "class")  # any argument of a class may be a path


def with_short_paths(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _changed(value, name, short_path) for name, value in options.items()}


def with_full_paths(value: Any, name: str) -> Any:
    return _changed(value, name, full_path)


def _changed(value: Any, name: str, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _changed(item, f"{name}.{key}", change) for key, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, name, change) for item in value]
    if isinstance(value, str) and kind_of(name) in WITH_PATHS:
        return change(value)
    return value
