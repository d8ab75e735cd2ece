"""Writes the home folder as ~ in records, since its path names the user."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# Options that hold paths, at any depth. The others hold text, which must stay as it is.
WITH_PATHS = (
    *("target", "drafter", "gate", "accept", "also", "costs", "trace", "train"),
    *("data.path", "data.name", "grammar.json_schema", "image"),
)


def home_folders() -> list[str]:
    """The home folder's path, with and without symlinks resolved. The longer comes first."""
    home = os.path.expanduser("~")
    found = {os.path.normpath(home), os.path.realpath(home)} if os.path.isabs(home) else set()
    return sorted(found - {os.sep}, key=len, reverse=True)


def short_path(path: str) -> str:
    for home in home_folders():
        if path == home or path.startswith(home + os.sep):
            return "~" + path[len(home) :]
    return path


def with_short_paths(options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_changed(options, short_path))


def full_path(path: str) -> str:
    return str(Path.home()) + path[1:] if path == "~" or path.startswith("~/") else path


def with_full_paths(value: Any, at: str) -> Any:
    """Expands ~ in an option that holds paths. `at` is its name and a dot, as in "target."."""
    return _changed(value, full_path, at)


def _changed(node: Any, change: Callable[[str], str], at: str = "") -> Any:
    if isinstance(node, Mapping):
        return {key: _changed(value, change, f"{at}{key}.") for key, value in node.items()}
    if isinstance(node, list):
        return [_changed(item, change, at) for item in node]
    holds_paths = at.startswith(tuple(f"{name}." for name in WITH_PATHS))
    return change(node) if isinstance(node, str) and holds_paths else node
