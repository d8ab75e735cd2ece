"""Reads the runs under a folder into data frames."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from specdec.analysis.metrics import OUTPUT, ROUND_FIELDS, generation_frame, measure
from specdec.analysis.settings import gate_as_run
from specdec.analysis.speedups import over_plain
from specdec.errors import SpecdecError, first_line
from specdec.options.saved import REPLAY_OPTIONS, read_saved_config
from specdec.store.checksums import check_unchanged
from specdec.store.kinds import (
    CONFIG,
    GENERATIONS,
    MANIFEST,
    MANIFEST_FORMAT,
    PROMPTS,
    REJECTIONS,
    ROUNDS,
    SUMMARY,
    SUMMARY_FORMAT,
    TOKENS,
)

log = logging.getLogger(__name__)

DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
    *(yaml.YAMLError, pa.ArrowException),
)
ADVICE = "Copy it again, or move it away."
MANIFEST_FIELDS = ("hardware", "model_revision", "prompt_hash", "drafter", "gate", "synthetic")


@dataclass(frozen=True)
class Runs:
    """Every frame has the column `run`: the run's folder, within the one that was read."""

    folder: Path
    runs: pd.DataFrame  # a row for each: its summary, its manifest, and options as `config.NAME`
    generations: pd.DataFrame  # generations.jsonl, with `task`, `identical`, `looped` and counts
    rounds: pd.DataFrame  # rounds.parquet
    replays: pd.DataFrame  # a row for each replay: its summary and its options

    def __repr__(self) -> str:
        frames = {k: v for k, v in vars(self).items() if isinstance(v, pd.DataFrame)}
        sizes = (f"{len(frame):,} {name}" for name, frame in frames.items())
        return f"Runs({', '.join(sizes)})"

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """A row for each prompt and turn, with the user's message as `prompt`."""

        def read(file: Path) -> pd.DataFrame:
            rows = [
                (line["prompt_id"], turn, text)
                for line in json_lines(file)
                for turn, text in enumerate(line["turns"])
            ]
            return pd.DataFrame(rows, columns=[*OUTPUT, "prompt"], dtype=object).astype(
                {"turn": int}
            )

        return self._gathered(
            PROMPTS, read, "They are from release 0.2 or before, or it was removed."
        )

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each token, with its draft, its confidence and the target's entropy."""
        return self._gathered(TOKENS, pd.read_parquet, "Run again with record_tokens=true.")

    @cached_property
    def rejections(self) -> pd.DataFrame:
        """A row for each rejection that was looked into."""
        frame = self._gathered(REJECTIONS, pd.read_parquet, "No rejection was looked into.")
        return frame.rename(columns={"entropy": "target_entropy"})

    def _gathered(
        self, name: str, read: Callable[[Path], pd.DataFrame], cause: str
    ) -> pd.DataFrame:
        """One frame from the runs that have this file."""
        frames = []
        for run in self.runs.to_dict("records"):
            if (file := Path(run["folder"], name)).exists():
                with naming_damage(file.parent):
                    frames.append(read(file).assign(run=run["run"]))
        if not frames:
            raise SpecdecError(f"None of the runs in {self.folder} has a {name}. {cause}")
        return pd.concat(frames, ignore_index=True)


def load_runs(folder: str | os.PathLike[str], *, outputs: bool = True) -> Runs:
    """Reads every finished run and replay in `folder`, at any depth.

    `outputs=False` leaves out the generations' tokens and text, which take most of the memory.
    """
    runs = read_runs(folder, outputs)
    if runs.runs.empty and runs.replays.empty:
        raise SpecdecError(f"{folder} holds no finished run. Give the output_dir of one.")
    return runs


def read_runs(folder: str | os.PathLike[str], outputs: bool, places: Iterable[Path] = ()) -> Runs:
    """As `load_runs`, but there may be none. `places` narrows it to some folders within."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise SpecdecError(f"{folder} is no folder. Give the output_dir of a run or a sweep.")
    runs, generations, rounds, replays = [], [], [], []
    for place in places or filter(_is_finished, folders(root)):
        name = place.relative_to(root).as_posix()
        if place == root and not (root / root.resolve().name).exists():
            name = root.resolve().name
        with naming_damage(place):
            summary = SUMMARY_FORMAT.versioned(SUMMARY_FORMAT.read(place / SUMMARY, ADVICE))
            config = read_saved_config(place)
            if summary.get("replayed") and "path" not in config["target"]:  # its trace kept none
                config = {key: config[key] for key in REPLAY_OPTIONS if key in config}
            row = {"run": name, "folder": str(place), **_flat(summary), **_flat(config, "config.")}
            if summary.get("replayed"):
                check_unchanged(place, ADVICE)
                replays.append(row)
                continue
            manifest = MANIFEST_FORMAT.read(place / MANIFEST, ADVICE)
            rounds.append(_read_rounds(place, name))
            g = _read_generations(place, manifest, rounds[-1], outputs)
            if len(g) != summary["outputs"]:
                raise ValueError(f"generations.jsonl should have {summary['outputs']} lines")
            check_unchanged(place, ADVICE)
            row |= _revised(summary, g) | _flat(manifest)
            row |= {key: manifest[key] for key in MANIFEST_FIELDS}
            if nodes := row.get("config.gate.nodes"):
                row["gate"] = gate_as_run(row["gate"], nodes, rounds[-1].to_pandas())
            runs.append(row)
            generations.append(g.assign(task=_tasks(g, config["data"]["tasks"] or {}), run=name))
    return Runs(
        root,
        pd.DataFrame(runs),
        pd.concat(generations, ignore_index=True) if runs else pd.DataFrame(),
        pa.concat_tables(rounds, promote_options="default").to_pandas() if runs else pd.DataFrame(),
        pd.DataFrame(replays),
    )


def read_summary(place: Path) -> dict[str, Any]:
    """The summary of a run or a replay. Outdated figures are recomputed, so always use this."""
    summary = SUMMARY_FORMAT.versioned(SUMMARY_FORMAT.read(place / SUMMARY, ADVICE))
    if summary.get("replayed") or _is_current(summary):
        return summary
    with naming_damage(place):
        manifest = MANIFEST_FORMAT.read(place / MANIFEST, ADVICE)
        g = _read_generations(place, manifest, _read_rounds(place, ""), outputs=False)
    return summary | _revised(summary, g)


def _is_current(summary: Mapping[str, Any]) -> bool:
    """Release 0.1's intervals were too narrow, and 0.2's rates under load left out the waits."""
    return ("prompts_needed" if "load" in summary else "timed_units") in summary


def _revised(summary: Mapping[str, Any], g: pd.DataFrame) -> dict[str, Any]:
    if _is_current(summary):
        return {}
    speedup = over_plain(g)
    if "load" in summary:
        return measure(g, speedup)
    return {key: speedup[key] for key in ("speedup_ci", "speedup_p", "timed_units")}


@contextmanager
def naming_damage(place: Path) -> Iterator[None]:
    try:
        yield
    except SpecdecError:
        raise
    except DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise SpecdecError(f"Cannot read the run {place}: {cause}. {ADVICE}") from error


def _is_finished(place: Path) -> bool:
    names = {entry.name for entry in place.iterdir()}
    if SUMMARY not in names and names >= {CONFIG, MANIFEST}:
        log.warning("%s is unfinished, and is left out. Its command resumes it.", place)
    return SUMMARY in names and bool(names & {CONFIG, MANIFEST})


def folders(root: Path) -> Iterator[Path]:
    """`root` and all folders under it, job 2 before job 10, without hidden or set-aside ones."""
    yield root
    names = {entry.name: entry for entry in root.iterdir()}
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name)):
        entry = names[name]
        is_cycle = entry.is_symlink() and root.resolve().is_relative_to(entry.resolve())
        if entry.is_dir() and not is_cycle and not re.fullmatch(r"\..*|earlier-\d+|__MACOSX", name):
            yield from folders(entry)


def _flat(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        is_nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def _read_rounds(place: Path, name: str) -> pa.Table:
    table = pq.ParquetFile(place / ROUNDS, read_dictionary=["prompt_id"]).read()
    if missing := set(ROUND_FIELDS) - set(table.column_names):
        raise ValueError(f"rounds.parquet has no column {min(missing)}")
    run = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [name])
    return table.add_column(0, "run", run)


def _read_generations(
    place: Path, manifest: Mapping[str, Any], rounds: pa.Table, outputs: bool
) -> pd.DataFrame:
    counted = [name for name in (*OUTPUT, "emitted", "forced") if name in rounds.column_names]
    lines, counts = json_lines(place / GENERATIONS), rounds.select(counted).to_pandas()
    return generation_frame(lines, counts, manifest.get("batch_size", 1), outputs)


def _tasks(g: pd.DataFrame, tasks: Mapping[str, list[str]]) -> list[str]:
    task_of = {category: task for task, categories in tasks.items() for category in categories}
    return [task_of.get(category, category) for category in g.category]


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError:
                raise ValueError(f"line {number} of {path.name} is not JSON") from None
