"""Writes a run's folder."""

import json
from dataclasses import asdict, fields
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
ROUND_SCHEMA = pa.schema(
    [("prompt_id", pa.string()), ("turn", pa.int32()), ("round", pa.int32())]
    + [(f.name, pa.int32() if f.type is int else pa.float64()) for f in fields(Round)]
)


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
        self._rounds += [{**name, "round": i, **asdict(r)} for i, r in enumerate(drafted.rounds)]

    def write_rounds(self) -> None:
        with replacing(self._folder / "rounds.parquet") as scratch:
            pq.write_table(pa.Table.from_pylist(self._rounds, ROUND_SCHEMA), scratch)

    def finish(self) -> dict[str, Any]:
        labels = {k: self._manifest[k] for k in ("format_version", "drafter", "gate", "synthetic")}
        summary = labels | summarise(self._generations, self._rounds)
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
