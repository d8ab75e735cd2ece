"""Progress bars. They show when the `specdec` logger is at INFO, as it is on the command line."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tqdm import tqdm


class Progress(Protocol):
    def __call__(self, done: int, total: int, note: str = "") -> None: ...


@contextmanager
def progress_bar(label: str, unit: str) -> Iterator[Progress]:
    shown = logging.getLogger("specdec").isEnabledFor(logging.INFO)
    with tqdm(
        desc=label,
        unit=unit,
        bar_format="{desc}: {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}]{postfix}",
        disable=not shown,
        delay=1,
        miniters=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    ) as bar:

        def advance(done: int, total: int, note: str = "") -> None:
            bar.total, bar.postfix = total, note
            bar.update(done - bar.n)

        yield advance
