"""A training run's folder: its record, its checkpoint and the model card."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.checkpoints.checkpoint import check_whole
from specdec.errors import SpecdecError
from specdec.learned.stored import VOCABULARY, read_json
from specdec.store.files import write_text
from specdec.store.formats import FileFormat
from specdec.store.job import JobFolder
from specdec.store.kinds import CHECKPOINT, TRAINING
from specdec.store.snapshots import read_snapshot, write_snapshot
from specdec.training.shards import with_digest

FORMAT = FileFormat(1)  # training.json and checkpoint.safetensors share it
ADVICE = "Choose another output_dir."
NEWER_SETUP = ("cuts_loops", "text_vocab")  # a run from release 0.1 goes on without these


@dataclass
class TrainingRecord:
    """What training.json holds."""

    setup: dict[str, Any]  # all that decides the result; a resumed run must have the same
    finished: bool = False
    data: dict[str, int] = field(default_factory=dict)
    parameters: int = 0
    steps: int = 0
    anchors: int = 0
    seconds: float = 0.0  # in training steps alone
    evaluations: list[dict[str, Any]] = field(default_factory=list)


class TrainingFolder(JobFolder):
    """Its options are the record's `setup`."""

    def __init__(self, path: Path, setup: dict[str, Any], tensor_file: str, alone: bool) -> None:
        """A process that is not `alone` takes no turn, since its group may share the cores."""
        super().__init__(path, json.loads(json.dumps(setup)))  # as it would be read back
        self._checkpoint, self._tensors = path / CHECKPOINT, path / tensor_file
        results = (tensor_file, "config.json", VOCABULARY)  # the card is the user's to edit
        *records, card = TRAINING.files
        files = (*records, *results, card)
        self.kind = replace(TRAINING, files=files, results=results, takes_turn=alone)

    def saved_options(self) -> Mapping[str, Any] | None:
        """A run that stopped before its first checkpoint gives way to any other."""
        if (record := self._saved_record()) is None:
            return None
        if not (record.finished or self._checkpoint.exists()):
            return self.options
        answers = with_digest(record.setup.get("answers", {}), self.options["answers"])
        newer = {name: self.options[name] for name in NEWER_SETUP}
        return newer | record.setup | {"answers": answers}

    @property
    def is_finished(self) -> bool:
        return bool((record := self._saved_record()) and record.finished)

    def check_results(self) -> None:
        check_whole(self._tensors)
        read_json(self.path / "config.json")

    def start(self, inputs: Mapping[str, Any]) -> TrainingRecord:
        """The finished run's record, or a new one. A checkpoint holds its own."""
        if (record := self._saved_record()) and self.is_current(inputs):
            return record
        if self.is_finished or (self._checkpoint.exists() and not self.has_inputs(inputs)):
            self.set_aside()
        self.write_record(record := TrainingRecord(dict(self.options)))
        self.save_inputs(inputs)
        return record

    def write_record(self, record: TrainingRecord) -> None:
        FORMAT.write(self.first_file, asdict(record))

    def save_checkpoint(self, record: TrainingRecord, arrays: dict[str, mx.array]) -> None:
        text = json.dumps(FORMAT.versioned(asdict(record)))
        as_numpy = {name: np.asarray(mx.contiguous(x)) for name, x in arrays.items()}
        write_snapshot(self._checkpoint, as_numpy, {"report": text})
        self.write_record(record)

    def load_checkpoint(self) -> tuple[TrainingRecord, dict[str, mx.array]] | None:
        if not self._checkpoint.is_file():
            return None
        arrays, texts = read_snapshot(self._checkpoint, "Delete it to start the training again.")
        fields = FORMAT.parse(json.loads(texts.get("report", "{}")), self._checkpoint, ADVICE)
        return _as_record(fields, self._checkpoint), {n: mx.array(x) for n, x in arrays.items()}

    def finish_with(self, record: TrainingRecord) -> None:
        record.finished = True
        write_text(self.path / "README.md", _card(record))
        self.write_record(record)
        self.finish()

    def _saved_record(self) -> TrainingRecord | None:
        file = self.first_file
        return _as_record(FORMAT.read(file, ADVICE), file) if file.is_file() else None


def _as_record(fields: dict[str, Any], source: Path) -> TrainingRecord:
    if fields.keys() != vars(TrainingRecord({})).keys() or not isinstance(fields["setup"], dict):
        raise SpecdecError(f"{source} is damaged. {ADVICE}")
    return TrainingRecord(**fields)


def _card(record: TrainingRecord) -> str:
    setup, data = record.setup, record.data
    drafter, target = _plain(setup["drafter"]), _plain(setup["config"]["specdec"]["target"])
    base = setup["config"].get("base_model")
    needs = f"the weights of {_plain(base)}" if base else "its target's embedding and head"
    made = "fine-tuned" if "init" in setup else "distilled"
    return f"""\
# {drafter} drafter for {target}

A speculative-decoding drafter of {record.parameters:,} trained parameters, made by `specdec train`.
It needs {needs}, and writes no text by itself.
Give this folder to specdec as `drafter.path`.

It was {made} on the target's own answers to {data["prompts"]:,} prompts
({data["answer_tokens"]:,} tokens of answers), in {record.steps:,} steps.
training.json has the settings.
{_held_out_figures(record) if record.evaluations else ""}"""


def _held_out_figures(record: TrainingRecord) -> str:
    data, last = record.data, record.evaluations[-1]
    rates = ", ".join("none" if r is None else f"{r:.2f}" for r in last["by_position"])
    rows = [(_plain(name), rate) for name, rate in last["by_category"].items() if name]
    table = "".join(f"| {n} | {r:.2f} |\n" for n, r in [*rows, ("All", last["tokens_per_round"])])
    return f"""
| {data["held_out_prompts"]} held-out prompts | Tokens a round at width {len(last["by_position"])} |
|---|---|
{table}
Acceptance by position: {rates}. Expect less on prompts unlike those it was trained on.
"""


def _plain(text: str) -> str:
    """Keeps a user's text from being read as Markdown."""
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(text.split()))
