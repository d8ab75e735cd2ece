"""Records of served traffic. Unless the user asks, they hold no text and no token."""

import logging
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

from specdec.costs import CostTable
from specdec.engine import Engine
from specdec.runs.folder import ConfiguredFolder
from specdec.runs.manifest import make_manifest
from specdec.serving.worker import Served
from specdec.store.files import append_line
from specdec.store.kinds import COSTS, REQUESTS, SERVED, SERVED_FORMAT, TRAFFIC

log = logging.getLogger(__name__)

ROUND_FIELDS = ("width", "drafted", "rows", "accepted", "emitted")


class TrafficFolder(ConfiguredFolder):
    """Each start of the server gets a folder within this one, since its code may have changed."""

    kind = TRAFFIC

    def recorder(self, engine: Engine, costs: CostTable, keep_text: bool) -> "Recorder":
        self.save_options()
        place = next(p for n in count(1) if not (p := self.path / f"start-{n}").exists())
        manifest = make_manifest(engine, [], costs)
        del manifest["format_version"], manifest["prompt_hash"]
        costs.save(place / COSTS)
        SERVED_FORMAT.write(place / SERVED, manifest)
        return Recorder(place / REQUESTS, engine.target.tokenizer if keep_text else None)


class Recorder:
    """Writes a line as each sequence ends. With a `tokenizer`, that has the prompt and answer."""

    def __init__(self, path: Path, tokenizer: Any) -> None:
        self._path, self._tokenizer, self._started = path, tokenizer, perf_counter()
        self.folder = path.parent
        self._whole_bytes = 0  # the size of the lines that were written in full
        self._lost = 0  # answers since the last of those

    def __call__(self, served: Served) -> None:
        job, result = served.job, served.result
        rounds = {name: [getattr(r, name) for r in result.rounds] for name in ROUND_FIELDS}
        rounds["forced"] = [int(r.notes.get("forced", 0)) for r in result.rounds]
        line = {
            "request_id": job.id,
            "arrival_seconds": job.arrival - self._started,
            "token_seconds": [round(seconds, 6) for seconds in served.token_seconds],
            "prompt_length": len(result.prompt_tokens),
            "cached_tokens": result.cached_tokens,
            "finish_reason": result.finish_reason,
            "rounds": rounds,
        }
        if self._tokenizer is not None:
            prompt = self._tokenizer.decode(list(result.prompt_tokens))
            line |= {"prompt": prompt, "text": result.text, "tokens": result.tokens}
        self._append(line | ({"lost_before": self._lost} if self._lost else {}))

    def _append(self, line: dict[str, Any]) -> None:
        """A full disk loses the line, and leaves no part of it to damage the next."""
        try:
            append_line(self._path, line)
            self._whole_bytes, self._lost = self._path.stat().st_size, 0
        except OSError as error:
            if not self._lost:
                log.warning("Answers go unrecorded: %s. Free some space.", error.strerror)
            self._lost += 1
            with suppress(OSError):
                os.truncate(self._path, self._whole_bytes)
