"""A training run's folder: its record, its checkpoint and the model card."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.checkpoints.checkpoint import check_whole
from specdec.errors import SpecdecError
from specdec.learned.stored import VOCABULARY, read_json
from specdec.store.files import replacing, write_text
from specdec.store.formats import FileFormat
from specdec.store.job import INPUTS, JobFolder
from specdec.training.shards import with_digest

FORMAT = FileFormat(1)  # of training.json and checkpoint.safetensors
RECORD, CHECKPOINT = "training.json", "checkpoint.safetensors"
ADVICE = "Choose another output_dir."
NEWER_SETUP = ("cuts_loops", "text_vocab")  # a run from release 0.1 goes on without these


@dataclass
class Report:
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
    """Its options are the report's `setup`."""

    holds = "a training run"
    temporary = (CHECKPOINT,)

    def __init__(self, path: Path, setup: dict[str, Any], tensor_file: str) -> None:
        super().__init__(path, json.loads(json.dumps(setup)))  # as it would be read back
        self._checkpoint, self._tensors = path / CHECKPOINT, path / tensor_file
        self.results = (tensor_file, "config.json", VOCABULARY)  # the card is the user's to edit
        self.files = (RECORD, "config.yaml", INPUTS, *self.results, "README.md")

    def saved_options(self) -> Mapping[str, Any] | None:
        """A run that stopped before its first checkpoint gives way to any other."""
        if (report := self._saved_report()) is None:
            return None
        if not (report.finished or self._checkpoint.exists()):
            return self.options
        answers = with_digest(report.setup.get("answers", {}), self.options["answers"])
        newer = {name: self.options[name] for name in NEWER_SETUP}
        return newer | report.setup | {"answers": answers}

    @property
    def is_finished(self) -> bool:
        return bool((report := self._saved_report()) and report.finished)

    def check_results(self) -> None:
        check_whole(self._tensors)
        read_json(self.path / "config.json")

    def start(self, inputs: Mapping[str, Any]) -> Report:
        """The finished run's report, or a new one. A checkpoint holds its own."""
        if (report := self._saved_report()) and self.is_current(inputs):
            return report
        if self.is_finished or (self._checkpoint.exists() and not self.has_inputs(inputs)):
            self.set_aside()
        self.write_record(report := Report(dict(self.options)))
        self.save_inputs(inputs)
        return report

    def write_record(self, report: Report) -> None:
        FORMAT.write(self.path / RECORD, asdict(report))

    def save_checkpoint(self, report: Report, arrays: dict[str, mx.array]) -> None:
        record = json.dumps(FORMAT.versioned(asdict(report)))
        with replacing(self._checkpoint) as scratch, scratch.open("wb") as file:
            mx.save_safetensors(file, arrays, {"report": record})
        self.write_record(report)

    def load_checkpoint(self) -> tuple[Report, dict[str, mx.array]] | None:
        if not self._checkpoint.is_file():
            return None
        check_whole(self._checkpoint, "Delete it to start the training again.")
        loaded: Any = mx.load(str(self._checkpoint), return_metadata=True)
        arrays, metadata = loaded
        mx.eval(arrays)
        fields = FORMAT.parse(json.loads(metadata.get("report", "{}")), self._checkpoint, ADVICE)
        return _as_report(fields, self._checkpoint), arrays

    def finish_with(self, report: Report) -> None:
        report.finished = True
        write_text(self.path / "README.md", _card(report))
        self.write_record(report)
        self.finish()

    def _saved_report(self) -> Report | None:
        file = self.path / RECORD
        return _as_report(FORMAT.read(file, ADVICE), file) if file.is_file() else None


def _as_report(fields: dict[str, Any], source: Path) -> Report:
    if fields.keys() != vars(Report({})).keys() or not isinstance(fields["setup"], dict):
        raise SpecdecError(f"{source} is damaged. {ADVICE}")
    return Report(**fields)


def _card(report: Report) -> str:
    setup, data = report.setup, report.data
    drafter, target = _plain(setup["drafter"]), _plain(setup["config"]["specdec"]["target"])
    base = setup["config"].get("base_model")
    needs = f"the weights of {_plain(base)}" if base else "its target's embedding and head"
    made = "fine-tuned" if "init" in setup else "distilled"
    return f"""\
# {drafter} drafter for {target}

A speculative-decoding drafter of {report.parameters:,} trained parameters, made by `specdec train`.
It needs {needs}, and writes no text by itself.
Give this folder to specdec as `drafter.path`.

It was {made} on the target's own answers to {data["prompts"]:,} prompts
({data["answer_tokens"]:,} tokens of answers), in {report.steps:,} steps.
training.json has the settings.
{_held_out_figures(report) if report.evaluations else ""}"""


def _held_out_figures(report: Report) -> str:
    data, last = report.data, report.evaluations[-1]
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
