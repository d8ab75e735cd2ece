"""A trace, and its files."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from specdec.analysis.records import DAMAGE
from specdec.costs import CostTable
from specdec.errors import SpecdecError, first_line
from specdec.options.saved import UNREADABLE, read_saved_config
from specdec.report.replays import REFUSED
from specdec.speculation.draft import DraftTree, first_choices
from specdec.store.checksums import check_unchanged
from specdec.store.files import replacing, write_text
from specdec.store.formats import FileFormat, filling
from specdec.store.kinds import COSTS, TRACE_DRAFTS, TRACE_INDEX

FORMAT = FileFormat(2, [filling(features=[])])  # trace.json has it
COLUMNS = {
    "prompt_id": pa.string(),
    "turn": pa.int32(),
    "category": pa.string(),
    **dict.fromkeys(["anchor", "context", "depth", "parent", "token"], pa.int32()),
    **dict.fromkeys(["first_choice", "reached", "accepted"], pa.bool_()),
}


@dataclass
class TracedOutput:
    prompt_id: str
    turn: int
    category: str
    prompt_length: int
    most_tokens: int  # the limit on its length, from max_tokens or the context
    tokens: list[int]
    drafts: list[DraftTree] = field(default_factory=list)  # after each token but the last
    # Format 1 has neither of these.
    prompt: list[int] | None = None
    entropy: list[float] | None = None  # the target's, where it chose each token

    @cached_property
    def main_paths(self) -> list[DraftTree]:
        return [draft.main_path() for draft in self.drafts]

    def max_width(self, anchor: int) -> int:
        return self.most_tokens - anchor - 2


@dataclass
class TraceInfo:
    drafter: str
    drafter_key: str
    synthetic: bool
    width: int
    takes_trees: bool
    branches: bool = False  # whether the drafter offers trees
    takes_beam: bool = False  # whether it offers trees only at a beam above 1
    asks: bool = False  # whether it asks the gate between its steps
    catch_up_ms: float = 0.0  # for each row that it has not seen
    round_ms: float = 0.0  # the engine's overhead in a round with a draft; a plain step hides it
    doubts: list[str] = field(default_factory=list)  # why a replay may differ from a live run
    features: list[str] = field(default_factory=list)  # that the drafter was asked for
    model: str = ""  # the target's name, without its owner or its folder

    @property
    def refusal(self) -> str | None:
        """Why no gate can be replayed on it, if that is so."""
        causes = (doubt for doubt in self.doubts if doubt in REFUSED)
        return next((f"This trace cannot be replayed: {c}. Use `run`." for c in causes), None)


@dataclass
class Trace:
    """What a drafter would propose at every position of some answers.

    `record_trace` makes one, `load_trace` reads one, and `replay` runs a gate over it.

    `about` describes the recording: its `drafter`, the `drafter_key` under which `costs` prices
    that, the target's name as `model`, the drafts' `width`, and any `doubts` that a replay would be
    exact.

    `outputs` has an entry for each answer, with its `prompt_id`, `turn`, `category`, `prompt` and
    `tokens`, the target's `entropy` at each token, and the `drafts` that follow each token but the
    last. `frame` gives the drafts as a table.
    """

    about: TraceInfo
    outputs: list[TracedOutput]
    costs: CostTable  # the table of the machine that it was made on
    skipped: bool = field(default=False, compare=False)  # `record_trace` found it finished
    # By cost table, so that a sweep's replays try the fixed widths once.
    best_fixed: dict[str, tuple[float, int]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def frame(self) -> pd.DataFrame:
        """A row for each drafted token, with its features and whether it would be accepted.

        A feature is the drafter's, and so is `entropy`. `target_entropy` is known where `reached`.
        """
        frame = self._table().to_pandas()
        entropies = {
            (output.prompt_id, output.turn, position): entropy
            for output in self.outputs
            for position, entropy in enumerate(output.entropy or ())
        }
        places = zip(frame.prompt_id, frame.turn, frame.anchor + frame.depth, strict=True)
        on_the_output = pd.Series(map(entropies.get, places), frame.index, dtype=float)
        return frame.assign(target_entropy=on_the_output.where(frame.reached))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """trace.json comes last, and marks a whole trace."""
        folder = Path(folder).expanduser()
        with replacing(folder / TRACE_DRAFTS) as scratch:
            pq.write_table(self._table(), scratch, compression="zstd")
        self.costs.save(folder / COSTS)
        outputs = [
            {k: v for k, v in vars(o).items() if k not in ("drafts", "main_paths")}
            for o in self.outputs
        ]
        index = FORMAT.versioned({**asdict(self.about), "outputs": outputs})
        write_text(folder / TRACE_INDEX, json.dumps(index) + "\n")

    def _table(self) -> pa.Table:
        rows = [row for output in self.outputs for row in _rows(output)]
        features = sorted({name for row in rows for name in row} - COLUMNS.keys())
        return pa.Table.from_pylist(
            rows, pa.schema(COLUMNS | dict.fromkeys(features, pa.float64()))
        )


def _rows(output: TracedOutput) -> list[dict[str, Any]]:
    rows, names = [], {key: getattr(output, key) for key in ("prompt_id", "turn", "category")}
    for anchor, draft in enumerate(output.drafts):
        if taken := draft.features.keys() & COLUMNS.keys():
            raise SpecdecError(f"A trace has its own column {min(taken)!r}. Rename that feature.")
        future = output.tokens[anchor + 1 : anchor + 1 + len(draft.tokens)]
        path, parents = {-1, *draft.path(future)}, draft.parent_nodes
        main_path = set(first_choices(parents))
        for node, (depth, parent) in enumerate(zip(draft.depths(), parents, strict=True)):
            place = {"anchor": anchor, "context": output.prompt_length + anchor, "depth": depth}
            place |= {"parent": parent, "token": draft.tokens[node]}
            labels = {"first_choice": node in main_path, "accepted": node in path}
            labels["reached"] = parent in path and depth <= len(future)
            rows.append(names | place | labels | {k: v[node] for k, v in draft.features.items()})
    return rows


def load_trace(folder: str | os.PathLike[str]) -> Trace:
    """Reads the `output_dir` of `specdec trace`."""
    folder = Path(folder).expanduser()
    if not (folder / TRACE_INDEX).is_file():
        raise SpecdecError(f"{folder} holds no finished trace. Make one with `specdec trace`.")
    costs = CostTable.load(folder / COSTS)
    index = FORMAT.read(folder / TRACE_INDEX, "Make the trace again.")
    try:
        outputs = [TracedOutput(**output) for output in index.pop("outputs")]
        about, columns = TraceInfo(**index), pq.read_table(folder / TRACE_DRAFTS).to_pydict()
        _fill_drafts(outputs, columns, about.branches)
    except DAMAGE as error:
        raise SpecdecError(
            f"Cannot read the trace {folder}: {first_line(error)}. Make it again."
        ) from error
    check_unchanged(folder, "Make the trace again.")
    with suppress(*UNREADABLE):  # an older trace names its model only among its options
        about.model = about.model or Path(read_saved_config(folder)["target"]["path"]).name
    return Trace(about, outputs, costs)


def _fill_drafts(
    outputs: list[TracedOutput], columns: dict[str, list[Any]], branches: bool
) -> None:
    rows, features = defaultdict(list), columns.keys() - COLUMNS.keys()
    places = zip(columns["prompt_id"], columns["turn"], columns["anchor"], strict=True)
    for row, place in enumerate(places):
        rows[place].append(row)
    for output in outputs:
        for anchor in range(len(output.tokens) - 1):
            indices = rows[output.prompt_id, output.turn, anchor]
            values = {
                key: [columns[key][i] for i in indices] for key in ("token", "parent", *features)
            }
            tokens, parents = values.pop("token"), values.pop("parent")
            given = {
                name: column for name, column in values.items() if column and None not in column
            }
            output.drafts.append(DraftTree(tokens, given, parents if branches else None))
