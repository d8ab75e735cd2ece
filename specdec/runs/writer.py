"""Writes a run's records."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from specdec.analysis import summarise
from specdec.analysis.settings import gate_as_run
from specdec.chat.images import IMAGES_KEY
from specdec.chat.reading import answer_of
from specdec.costs import CostTable
from specdec.engine import Generation, Round
from specdec.engine.text import TextStream
from specdec.errors import SpecdecError
from specdec.prompts.rows import Conversation
from specdec.prompts.scoring import matches
from specdec.runs.compare import Answers, Pair
from specdec.runs.folder import RunFolder
from specdec.runs.rejections import REJECTION_COLUMNS, Output, Rejection, find_rejections
from specdec.runs.tokens import Origin, find_origins, spell
from specdec.store.checksums import CHECKSUMS
from specdec.store.files import append_line, read_lines, replacing, write_json, write_text
from specdec.store.kinds import (
    COSTS,
    GENERATIONS,
    JOURNAL,
    LEARNED,
    MANIFEST,
    PROMPTS,
    REJECTIONS,
    ROUNDS,
    SUMMARY,
    TOKENS,
)

# The manifest's fields that may differ when a run resumes. `source_digest` still pins the code.
FREE_TO_CHANGE = {"format_version", "created", "commit", "model", "job"}
ROUND_COLUMNS = [("prompt_id", pa.string()), ("turn", pa.int32()), ("round", pa.int32())] + [
    (f.name, pa.int32() if f.type is int else pa.float64())
    for f in fields(Round)
    if f.type in (int, float)
]


def generation_line(pair: Pair) -> dict[str, Any]:
    plain, drafted = pair.plain, pair.drafted
    return {
        "prompt_id": pair.conversation.prompt_id,
        "turn": pair.turn,
        "category": pair.conversation.category,
        "prompt_length": len(plain.prompt_tokens),
        "tokens": drafted.tokens,
        "baseline_tokens": plain.tokens,
        "text": drafted.text,
        "finish_reason": drafted.finish_reason,
        "divergence": pair.divergence,
        "comparable": pair.comparable,
        "timed_group": pair.timed_group,
        "prefill_seconds": drafted.prefill_seconds,
        "first_token_seconds": drafted.first_token_seconds,
        "decode_seconds": drafted.decode_seconds,
        "baseline_prefill_seconds": plain.prefill_seconds,
        "baseline_first_token_seconds": plain.first_token_seconds,
        "baseline_decode_seconds": plain.decode_seconds,
    }


def prompt_line(conversation: Conversation) -> dict[str, Any]:
    """Its text alone: an image is only counted."""
    chat = conversation.messages()
    return {
        "prompt_id": conversation.prompt_id,
        "turns": conversation.turns,
        "opening": [{"role": m["role"], "content": m.get("content")} for m in conversation.opening],
        "images": sum(len(message.get(IMAGES_KEY, ())) for message in chat),
    }


def token_pieces(tokenizer: Any, result: Generation) -> list[list[str]]:
    """[text, kind] for each token. With these a report needs no tokenizer.

    One that replaced a draft also has the draft's text.
    """
    stream, pieces = TextStream(tokenizer, result.prompt_tokens, ()), []
    for number, (token, kind) in enumerate(zip(result.tokens, result.kinds, strict=True), start=1):
        stream.add(token)
        taken = stream.take([kind], final=number == len(result.tokens))
        pieces.append(["".join(piece.text for piece in taken), kind])
    for position, _, rejected in find_rejections(result):
        pieces[position].append(spell(tokenizer, result.tokens[position - 1 : position], rejected))
    return pieces


def round_rows(prompt_id: str, turn: int, rounds: Sequence[Round]) -> list[dict[str, Any]]:
    names = [name for name, _ in ROUND_COLUMNS[3:]]
    if taken := {name for round in rounds for name in round.notes} & dict(ROUND_COLUMNS).keys():
        raise SpecdecError(f"A run has its own column {min(taken)!r}. Rename the rule's note.")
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

    def __init__(self, folder: RunFolder, manifest: dict[str, Any], tokenizer: Any) -> None:
        self.folder, self._path, self._manifest = folder, folder.path, manifest
        self._tokenizer = tokenizer
        self._generations: list[dict[str, Any]] = []
        self._journal: list[dict[str, Any]] = []

    @property
    def answers(self) -> Answers:
        return {_turn(entry): entry["answer"] for entry in self._journal}

    @property
    def outputs(self) -> list[Output]:
        return [
            Output(
                *_turn(line), line["tokens"], [Rejection(*saved) for saved in entry["rejections"]]
            )
            for line, entry in zip(self._generations, self._journal, strict=True)
        ]

    @property
    def origins(self) -> list[tuple[dict[str, Any], list[Origin]]]:
        """Each output's line of generations.jsonl, and where each of its tokens came from."""
        return [
            (line, [Origin(*saved) for saved in entry["origins"]])
            for line, entry in zip(self._generations, self._journal, strict=True)
        ]

    @property
    def _rounds(self) -> list[dict[str, Any]]:
        return [row for entry in self._journal for row in entry["rounds"]]

    def answered(self) -> Answers:
        """The turns that an unfinished attempt at the same run has recorded whole."""
        inputs = {k: v for k, v in self._manifest.items() if k not in FREE_TO_CHANGE}
        if not self.folder.has_inputs(inputs):
            return {}
        lines = list(read_lines(self._path / GENERATIONS))
        if any(line.get("shared_cores") for line in lines):  # release 0.1 kept such times
            return {}
        recorded = set(map(_turn, lines))
        entries = read_lines(self._path / JOURNAL)
        return {_turn(entry): entry["answer"] for entry in entries if _turn(entry) in recorded}

    def start(self, costs: CostTable) -> None:
        """Any outputs that an earlier attempt measured are set aside."""
        if (self._path / SUMMARY).exists() or any(read_lines(self._path / GENERATIONS)):
            self.folder.set_aside()
        for name in (GENERATIONS, JOURNAL, LEARNED, REJECTIONS, TOKENS, CHECKSUMS):
            (self._path / name).unlink(missing_ok=True)
        self.folder.save_options()
        write_json(self._path / MANIFEST, self._manifest)
        costs.save(self._path / COSTS)

    def resume(self, kept: Answers) -> None:
        """Keeps only these turns, dropping any that was cut short or that another arm lacks."""
        self._generations = self._keep_only(kept, GENERATIONS)
        self._journal = [
            {"rejections": [], "origins": [Origin()] * len(line["tokens"])} | entry
            for line, entry in zip(self._generations, self._keep_only(kept, JOURNAL), strict=True)
        ]

    def add(self, pair: Pair) -> None:
        plain, drafted, generation = pair.plain, pair.drafted, generation_line(pair)
        name = {"prompt_id": pair.conversation.prompt_id, "turn": pair.turn}
        rejections, references = find_rejections(drafted), pair.conversation.references
        generation |= {"pieces": token_pieces(self._tokenizer, drafted), **pair.timeline}
        if references:
            for field, result in [("correct", drafted), ("baseline_correct", plain)]:
                answer = answer_of(
                    self._tokenizer, result.prompt_tokens, result.text, result.tokens
                )
                generation[field] = matches(answer, references, pair.conversation.turns[0])
        rounds = round_rows(pair.conversation.prompt_id, pair.turn, drafted.rounds)
        entry = name | {"answer": plain.text, "rounds": rounds, "rejections": rejections}
        entry["origins"] = find_origins(drafted)
        append_line(self._path / JOURNAL, entry)
        append_line(self._path / GENERATIONS, generation)
        self._generations.append(generation)
        self._journal.append(entry)

    def write_prompts(self, conversations: Sequence[Conversation]) -> None:
        lines = (json.dumps(prompt_line(conversation)) + "\n" for conversation in conversations)
        write_text(self._path / PROMPTS, "".join(lines))

    def write_tokens(self, table: pa.Table) -> None:
        with replacing(self._path / TOKENS) as scratch:
            pq.write_table(table, scratch, compression="zstd")

    def write_rejections(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            with replacing(self._path / REJECTIONS) as scratch:
                pq.write_table(pa.Table.from_pylist(rows, REJECTION_COLUMNS), scratch)

    def write_rounds(self) -> None:
        write_rounds(self._path / ROUNDS, self._rounds)

    def finish(self, is_proved: bool, **extra: object) -> None:
        """`is_proved` says that the rule is known to be lossless, with no need to measure."""
        names = "format_version", "drafter", "gate", "synthetic", "accept", "lossy", "costs"
        summary = {name: self._manifest[name] for name in names}
        summary |= summarise(self._generations, self._rounds, self._manifest["batch_size"]) | extra
        rounds = pd.DataFrame(self._rounds, columns=["rows", "drafted", "scratch"])
        nodes = self.folder.options["gate"].get("nodes")
        summary["gate"] = gate_as_run(summary["gate"], nodes, rounds)
        if is_proved:
            summary["departure"] = 0.0
        write_json(self._path / SUMMARY, summary)

    def _keep_only(self, kept: Answers, name: str) -> list[dict[str, Any]]:
        lines = [line for line in read_lines(self._path / name) if _turn(line) in kept]
        write_text(self._path / name, "".join(json.dumps(line) + "\n" for line in lines))
        return lines


def _turn(line: dict[str, Any]) -> tuple[str, int]:
    return line["prompt_id"], line["turn"]
