"""Keeps text from a model or a file from acting on the terminal, in any encoding."""

import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

# All control characters but the tab and the line end, and those that reorder the text round them.
CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Spells each control character out, as in \\x1b."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


@contextmanager
def guarded_output() -> Iterator[None]:
    """Spells out control characters on standard output.

    Standard error is not wrapped, since progress bars move the cursor. `VisibleFormatter` guards
    the log lines there.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error always has
    with redirect_stdout(_Guarded(sys.stdout)):
        yield


def write_raw(text: str) -> None:
    """Writes to standard output without escaping control characters."""
    stream = getattr(sys.stdout, "unguarded", sys.stdout)
    stream.write(text)
    stream.flush()


class VisibleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self.unguarded = getattr(stream, "unguarded", stream)

    def write(self, text: str) -> int:
        self.unguarded.write(visible(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)
