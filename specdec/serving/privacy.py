"""Keeps the owner's folders out of all that the server says, and clients' texts apart."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from pathlib import PurePath
from time import monotonic

from starlette.requests import Request

from specdec.store.home import short_path, without_home

FOLDERS = re.compile(r"(?<![\w.:/#<])~?/(?:[^\s/]+/)+")  # of an absolute path, within a text
LINES_A_MINUTE = 10  # from each place in the code


def public_name(name: str) -> str:
    """A model's name on the hub, or the last part of its folder."""
    folder = os.path.abspath(os.path.expanduser(name))
    return PurePath(short_path(folder)).name if os.path.isdir(folder) else name


def without_folders(text: str, model: str) -> str:
    if os.sep in model:
        text = text.replace(model, public_name(model))
    return FOLDERS.sub("", without_home(text))


def prefix_scope(http: Request, identity: list[str]) -> str:
    """Differs between any two clients that a request can tell apart."""
    signs = [http.client and http.client.host, http.headers.get("authorization"), *identity]
    return hashlib.sha256(json.dumps(signs).encode()).hexdigest()


class LogFilter(logging.Filter):
    """Writes the home folder as ~, and keeps clients from filling the log."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0
        self._lines: Counter[tuple[str, int]] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if (minute := int(monotonic() // 60)) != self._minute:
            self._minute, self._lines = minute, Counter()
        self._lines[record.pathname, record.lineno] += 1
        record.msg = without_home(logging.Formatter().format(record))  # with any traceback
        record.args = record.exc_info = record.exc_text = None
        return self._lines[record.pathname, record.lineno] <= LINES_A_MINUTE
