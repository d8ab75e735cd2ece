"""A training run's folder: its record, its checkpoint and the model card."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.files import replacing, write_json, write_text
from specdec.learned.stored import read_json
from specdec.target.checkpoint import check_whole

FORMAT_VERSION = 1  # of training.json and checkpoint.safetensors
RECORD, CHECKPOINT = "training.json", "checkpoint.safetensors"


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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, setup: dict[str, Any]) -> Report:
        """The record of this same run, or a new one. Another run is never overwritten."""
        setup = json.loads(json.dumps(setup))
        if not (self.path / RECORD).is_file():
            ours = ("config.json", "config.yaml", "README.md", "*.safetensors")
            if any(any(self.path.glob(pattern)) for pattern in ours):
                raise SpecdecError(f"{self.path} holds other work. Choose another output_dir.")
            return Report(setup)
        report = self._parse(read_json(self.path / RECORD), RECORD)
        for name, value in setup.items():
            if report.setup.get(name) != value and (report.finished or self._checkpoint.exists()):
                raise SpecdecError(
                    f"{self.path} holds a training run with another {name}. "
                    "Use its options to resume it, or choose another output_dir."
                )
        return report if report.finished else Report(setup)

    def write_record(self, report: Report) -> None:
        write_json(self.path / RECORD, {"format_version": FORMAT_VERSION, **asdict(report)})

    def save_checkpoint(self, report: Report, arrays: dict[str, mx.array]) -> None:
        record = json.dumps({"format_version": FORMAT_VERSION, **asdict(report)})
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
        return self._parse(json.loads(metadata.get("report", "{}")), CHECKPOINT), arrays

    def finish(self, report: Report) -> None:
        report.finished = True
        write_text(self.path / "README.md", _card(report))
        self.write_record(report)
        self._checkpoint.unlink(missing_ok=True)

    @property
    def _checkpoint(self) -> Path:
        return self.path / CHECKPOINT

    def _parse(self, record: dict[str, Any], name: str) -> Report:
        fields = record.keys() - {"format_version"}
        if record.get("format_version") != FORMAT_VERSION or fields != vars(Report({})).keys():
            raise SpecdecError(
                f"{self.path / name} is damaged, or from a newer specdec. "
                "Choose another output_dir."
            )
        return Report(**{key: record[key] for key in fields})


def _card(report: Report) -> str:
    setup, data, last = report.setup, report.data, report.evaluations[-1]
    drafter, target = _plain(setup["drafter"]), _plain(setup["config"]["specdec"]["target"])
    rates = ", ".join("none" if r is None else f"{r:.2f}" for r in last["by_position"])
    rows = [(_plain(name), rate) for name, rate in last["by_category"].items() if name]
    table = "".join(f"| {n} | {r:.2f} |\n" for n, r in [*rows, ("All", last["tokens_per_round"])])
    return f"""\
# {drafter} drafter for {target}

A speculative-decoding drafter of {report.parameters:,} parameters, made by `specdec train`. It
needs its target's embedding and head, and writes no text by itself. Give this folder to specdec as
`drafter.path`.

It was distilled from the target's own answers to {data["prompts"]:,} prompts
({data["answer_tokens"]:,} tokens of answers), in {report.steps:,} steps.
training.json has the settings.

| {data["held_out_prompts"]} held-out prompts | Tokens a round at width {len(last["by_position"])} |
|---|---|
{table}
Acceptance by position: {rates}. Expect less on prompts unlike those it was trained on.
"""


def _plain(text: str) -> str:
    """Keeps a user's text from being read as Markdown."""
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(text.split()))
