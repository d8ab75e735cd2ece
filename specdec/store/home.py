"""Writes the home folder as ~ in records, since its path names the user."""

import os
import re
from pathlib import Path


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


def without_home(text: str) -> str:
    """For text that may hold paths anywhere, such as a command line."""
    for home in home_folders():
        text = re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w.-])", "~", text)
    return text


def full_path(path: str) -> str:
    return str(Path.home()) + path[1:] if path == "~" or path.startswith("~/") else path
