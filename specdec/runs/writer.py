"""Writes a run's folder."""

import json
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
from specdec.errors import SpecdecError
from specdec.files import replacing, write_json, write_text
from specdec.runs.compare import Pair

RUN_FILES = (
    "config.yaml",
    "manifest.json",
    "costs.json",
    "generations.jsonl",
    "rounds.parquet",
    "summary.json",
)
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
    """Each generation is on disk as soon as it ends. `summary.json` marks a finished run."""

    def __init__(self, folder: Path, config_yaml: str) -> None:
        if folder.exists() and not folder.is_dir():
            raise SpecdecError(f"{folder} is a file. Choose a folder for output_dir.")
        config = folder / "config.yaml"
        if config.exists() and config.read_bytes() != config_yaml.encode():
            raise SpecdecError(
                f"{folder} holds a run with other options. Choose another output_dir."
            )
        self._folder, self._config_yaml = folder, config_yaml
        self._manifest: dict[str, Any] = {}
        self._generations: list[dict[str, Any]] = []
        self._rounds: list[dict[str, Any]] = []

    def start(self, manifest: dict[str, Any], costs: CostTable) -> None:
        self._manifest = manifest
        self._set_aside_earlier_attempt()
        write_text(self._folder / "config.yaml", self._config_yaml)
        write_json(self._folder / "manifest.json", manifest)
        costs.save(self._folder / "costs.json")

    def add(self, pair: Pair) -> None:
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
            "prefill_seconds": drafted.prefill_seconds,
            "first_token_seconds": drafted.first_token_seconds,
            "decode_seconds": drafted.decode_seconds,
            "baseline_prefill_seconds": plain.prefill_seconds,
            "baseline_first_token_seconds": plain.first_token_seconds,
            "baseline_decode_seconds": plain.decode_seconds,
        }
        with (self._folder / "generations.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(generation) + "\n")
        self._generations.append(generation)
        self._rounds += round_rows(pair.conversation.prompt_id, pair.turn, drafted.rounds)

    def write_rounds(self) -> None:
        write_rounds(self._folder / "rounds.parquet", self._rounds)

    def finish(self) -> dict[str, Any]:
        names = "format_version", "drafter", "gate", "synthetic", "accept", "lossy", "costs"
        summary = {name: self._manifest[name] for name in names} | summarise(
            self._generations, self._rounds
        )
        write_json(self._folder / "summary.json", summary)
        return summary

    def _set_aside_earlier_attempt(self) -> None:
        """Running the same job again keeps the old measurements, in earlier-1, earlier-2, ..."""
        if not (self._folder / "generations.jsonl").exists():
            return
        spare = next(p for n in count(1) if not (p := self._folder / f"earlier-{n}").exists())
        spare.mkdir()
        for name in RUN_FILES:
            if (self._folder / name).exists():
                (self._folder / name).rename(spare / name)
