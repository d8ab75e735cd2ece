"""Writes a run's folder."""

import json
import logging
from collections.abc import Sequence
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from specdec.analysis import summarise
from specdec.costs import CostTable
from specdec.engine import Round
from specdec.files import append_line, read_lines, replacing, write_json, write_text
from specdec.run_files import JOURNAL, RECEIPT, RUN_FILES
from specdec.runs.compare import Answers, Pair

log = logging.getLogger(__name__)

FREE_TO_CHANGE = {"created", "commit", "model"}  # of the manifest, between a stop and a resume
ROUND_COLUMNS = [("prompt_id", pa.string()), ("turn", pa.int32()), ("round", pa.int32())] + [
    (f.name, pa.int32() if f.type is int else pa.float64())
    for f in fields(Round)
    if f.name != "notes"
]


def round_rows(prompt_id: str, turn: int, rounds: Sequence[Round]) -> list[dict[str, Any]]:
    names = [name for name, _ in ROUND_COLUMNS[3:]]
    return [
        {"prompt_id": prompt_id, "turn": turn, "round": i}
        | {name: getattr(round, name) for name in names}
        | round.notes
        for i, round in enumerate(rounds)
    ]


def write_rounds(path: Path, rows: list[dict[str, Any]]) -> None:
    """Each name among the rounds' notes becomes a column of floats."""
    notes = sorted({name for row in rows for name in row} - dict(ROUND_COLUMNS).keys())
    schema = pa.schema(ROUND_COLUMNS + [(name, pa.float64()) for name in notes])
    with replacing(path) as scratch:
        pq.write_table(pa.Table.from_pylist(rows, schema), scratch)


class RunWriter:
    """Each generation is on disk as soon as it ends. `summary.json` marks a finished run.

    Parquet cannot be appended to, so until then the rounds are kept in a journal.
    """

    def __init__(self, folder: Path, config_yaml: str) -> None:
        self.folder, self._config_yaml = folder, config_yaml
        self._manifest: dict[str, Any] = {}
        self._generations: list[dict[str, Any]] = []
        self._rounds: list[dict[str, Any]] = []

    def saved(self, name: str) -> dict[str, Any]:
        """A JSON file that is already in the folder, or nothing."""
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def answered(self, manifest: dict[str, Any]) -> Answers:
        """The turns that an unfinished attempt at the same run has recorded whole."""
        saved = self.saved("manifest.json")
        if any(saved.get(key) != manifest.get(key) for key in manifest.keys() - FREE_TO_CHANGE):
            return {}
        recorded = set(map(_turn, read_lines(self.folder / "generations.jsonl")))
        entries = read_lines(self.folder / JOURNAL)
        return {_turn(entry): entry["answer"] for entry in entries if _turn(entry) in recorded}

    def start(self, manifest: dict[str, Any], costs: CostTable) -> None:
        self._manifest = manifest
        self._set_aside_earlier_attempt()
        write_text(self.folder / "config.yaml", self._config_yaml)
        write_json(self.folder / "manifest.json", manifest)
        costs.save(self.folder / "costs.json")

    def resume(self, kept: Answers) -> None:
        """Drops all but those turns: a cut line, or one that another drafter never got."""
        self._manifest = self.saved("manifest.json")
        self._generations, entries = (
            self._keep_only(kept, name) for name in ("generations.jsonl", JOURNAL)
        )
        self._rounds = [row for entry in entries for row in entry["rounds"]]

    def add(self, pair: Pair, shared_cores: bool = False) -> None:
        plain, drafted = pair.plain, pair.drafted
        name = {"prompt_id": pair.conversation.prompt_id, "turn": pair.turn}
        generation = {
            **name,
            "category": pair.conversation.category,
            "prompt_length": len(plain.prompt_tokens),
            "tokens": drafted.tokens,
            "baseline_tokens": plain.tokens,
            "text": drafted.text,
            "finish_reason": drafted.finish_reason,
            "divergence": pair.divergence,
            "comparable": pair.comparable,
            "shared_cores": shared_cores,
            "prefill_seconds": drafted.prefill_seconds,
            "first_token_seconds": drafted.first_token_seconds,
            "decode_seconds": drafted.decode_seconds,
            "baseline_prefill_seconds": plain.prefill_seconds,
            "baseline_first_token_seconds": plain.first_token_seconds,
            "baseline_decode_seconds": plain.decode_seconds,
        }
        rounds = round_rows(pair.conversation.prompt_id, pair.turn, drafted.rounds)
        append_line(self.folder / JOURNAL, name | {"answer": plain.text, "rounds": rounds})
        append_line(self.folder / "generations.jsonl", generation)
        self._generations.append(generation)
        self._rounds += rounds

    def write_rounds(self) -> None:
        write_rounds(self.folder / "rounds.parquet", self._rounds)

    def finish(self, **extra: object) -> dict[str, Any]:
        names = "format_version", "drafter", "gate", "synthetic", "accept", "lossy", "costs"
        summary = {name: self._manifest[name] for name in names}
        summary |= summarise(self._generations, self._rounds) | extra
        write_json(self.folder / "summary.json", summary)
        return summary

    def tidy(self) -> None:
        """After `finish`: removes the journal, and any scratch files that a kill left."""
        for name in (*RUN_FILES, JOURNAL):
            for scratch in self.folder.glob(f".{name}.*"):
                scratch.unlink()
        (self.folder / JOURNAL).unlink(missing_ok=True)

    def _keep_only(self, kept: Answers, name: str) -> list[dict[str, Any]]:
        lines = [line for line in read_lines(self.folder / name) if _turn(line) in kept]
        write_text(self.folder / name, "".join(json.dumps(line) + "\n" for line in lines))
        return lines

    def _set_aside_earlier_attempt(self) -> None:
        """Measuring again keeps the old measurements, in earlier-1, earlier-2, ..."""
        if not any(read_lines(self.folder / "generations.jsonl")):
            for name in ("generations.jsonl", JOURNAL):
                (self.folder / name).unlink(missing_ok=True)
            return
        spare = next(p for n in count(1) if not (p := self.folder / f"earlier-{n}").exists())
        spare.mkdir()
        log.info("Measuring again. The earlier records move to %s.", spare)
        for name in (JOURNAL, RECEIPT, *reversed(RUN_FILES)):  # what is left never looks done
            if (self.folder / name).exists():
                (self.folder / name).rename(spare / name)


def _turn(line: dict[str, Any]) -> tuple[str, int]:
    return line["prompt_id"], line["turn"]
