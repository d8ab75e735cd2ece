"""The folder that a command writes to when it is given none."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from specdec.files import claiming

log = logging.getLogger(__name__)

OUTPUTS = Path("outputs")


@contextmanager
def default_folder(words: list[str], resumes: bool) -> Iterator[Path]:
    """outputs/<date and time>, or the folder that the same command left unfinished.

    A marker that is named after the command stays in the folder until the command succeeds.
    """
    now = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = (now if n == 1 else f"{now}_{n}" for n in count(1))
    fresh = next(OUTPUTS / name for name in names if not (OUTPUTS / name).exists())
    if not resumes or any(word.startswith("output_dir=") for word in words):
        yield fresh
        return

    name = f".unfinished-{hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]}"
    with ExitStack() as claims:
        left = sorted(OUTPUTS.glob(f"*/{name}"), reverse=True)
        marker = next((m for m in left if claims.enter_context(claiming(m))), fresh / name)
        if marker in left:
            log.info("Going on with %s, which this command left unfinished.", marker.parent)
        else:
            with suppress(OSError):  # a config may name a folder elsewhere
                fresh.mkdir(parents=True, exist_ok=True)
                marker.touch()
                claims.enter_context(claiming(marker))
        succeeded = False
        try:
            yield marker.parent
            succeeded = True
        finally:
            if succeeded or not any(marker.parent.rglob("*.json")):
                with suppress(OSError):
                    marker.unlink()
                    marker.parent.rmdir()  # these two go only if they are empty
                    OUTPUTS.rmdir()
