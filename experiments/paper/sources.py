"""The records as the text sees them: each one's figures to quote, and its report's parts."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import specdec
from experiments.peers.figure import peers_figure
from experiments.peers.results import peer_tables
from specdec.analysis.methods import Method
from specdec.report import canvas
from specdec.report.contents import Contents, ReportOptions
from specdec.report.figures import CAPTIONS
from specdec.report.latex import latex_table
from specdec.report.markup import Table
from specdec.report.prefill import with_prefill
from specdec.report.replays import replay_table
from specdec.report.styles import STYLES

VENUE = "acl"
STYLE = STYLES[VENUE]


class SetTable(NamedTuple):
    table: Table
    latex: str


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Any


def set_table(table: Table) -> SetTable:
    return SetTable(table, latex_table(table, STYLE))


class Result(NamedTuple):
    """One method on one task, or on all of them."""

    method: Method
    row: pd.Series  # of results.csv
    generations: pd.DataFrame

    @property
    def speedup(self) -> str:
        return _quoted(self.row)

    @property
    def with_prefill(self) -> str:
        return _quoted(with_prefill(self.generations))

    @property
    def mean_length(self) -> float:
        return self.generations.prompt_length.mean()

    @property
    def identical(self) -> str:
        return f"{self.generations.identical.sum():,.0f} of {len(self.generations):,}"


class Report:
    """A folder of runs, through the ordinary report."""

    def __init__(self, path: Path, options: ReportOptions) -> None:
        self.path = path
        self._contents = Contents(specdec.load_runs(path, outputs=False), options)
        self.first = self._contents.methods[0]

    def table(self, kind: str) -> SetTable:
        table = replace(self._tables[kind], name=f"{self.path.name}-{kind}")
        return SetTable(table, self._contents.latex(table))

    def figure(self, kind: str) -> Plot:
        if (figure := self._contents.figure(kind)) is None:
            raise specdec.SpecdecError(f"The record {self.path.name} holds nothing for {kind}.")
        return Plot(f"{self.path.name}-{kind}", CAPTIONS[kind], figure)

    @cached_property
    def _tables(self) -> dict[str, Table]:
        return {table.name: table for table in self._contents.tables()}

    @cached_property
    def _results(self) -> list[Result]:
        methods = {method.label: method for method in self._contents.methods}
        return [
            Result(
                m := methods[row.method], row, m.generations if row.pooled else m.tasks[row.task]
            )
            for _, row in self._contents.over_plain.iterrows()
        ]

    @property
    def overall(self) -> list[Result]:
        """Each method over all its prompts."""
        return [result for result in self._results if result.row.pooled]

    @property
    def best(self) -> Result:
        return max(self.overall, key=lambda result: result.row.speedup)

    @property
    def tasks(self) -> list[Result]:
        """The first method's results by task, from its slowest to its fastest."""
        own = (r for r in self._results if r.method is self.first and not r.row.pooled)
        return sorted(own, key=lambda result: result.row.speedup)

    @property
    def sample(self) -> str:
        counts = sorted({result.row.conversations for result in self.tasks})
        each = " to ".join(map(str, dict.fromkeys(counts[:1] + counts[-1:])))
        return f"{self.prompts} prompts" + (f", {each} a task" if each else "")

    @property
    def prompts(self) -> int:
        return int(self.best.row.conversations)

    @property
    def limit(self) -> str:
        return f"{self.first.settings['max_tokens']:,}"

    @property
    def model(self) -> str:
        return self.first.settings["model"].removesuffix("-Instruct")

    @property
    def manifest(self) -> dict[str, Any]:
        return json.loads(Path(self.first.first.folder, "manifest.json").read_bytes())

    def pass_cost(self, rows: int) -> str:
        """In plain steps, at the table's shortest context."""
        curves = self.first.costs.verify_ms
        return f"{curves[min(curves)][rows] / curves[min(curves)][1]:.1f}"


class Peers:
    """What the peer benchmark saved."""

    def __init__(self, path: Path) -> None:
        self.path, self._saved = path, json.loads(path.read_bytes())
        self.manifest, self.prompts = self._saved["key"], len(self._saved["decoding"])
        self._table = replace(peer_tables(self._saved)[0], name=path.stem)

    def table(self) -> SetTable:
        return set_table(self._table)

    def figure(self) -> Plot:
        caption = "Speed against KL from float32. A hollow point is one short prompt, timed once."
        with canvas.styled(STYLE):
            return Plot(self.path.stem, caption, peers_figure(self._saved, STYLE))

    def ratio(self, mode: str, column: str) -> str:
        """A cell in one of specdec's rows of the table."""
        (row,) = (row for row in self._table.rows if row[0] == f"specdec q4-calibrated, {mode}")
        return row[self._table.header.index(column)].replace(" ", "\N{MULTIPLICATION SIGN} ")


class Replays:
    """Replayed gates. They have no manifest, so the machine is that of the trace's cost table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = json.loads((path / "mtp-trace/costs.json").read_bytes())["key"]

    def table(self) -> SetTable:
        table = replay_table(pd.read_csv(self.path / "replays.csv"))
        return set_table(replace(table, name=self.path.name))


Source = Report | Peers | Replays


def open_source(path: Path, options: ReportOptions) -> Source:
    if path.suffix == ".json":
        return Peers(path)
    if (path / "replays.csv").exists():
        return Replays(path)
    return Report(path, options | {"style": VENUE})


def _quoted(row: pd.Series) -> str:
    ratio = f"{row.speedup:.2f}\N{MULTIPLICATION SIGN}"
    if pd.isna(row.speedup_low):
        return ratio
    return f"{ratio} ({row.speedup_low:.2f}\N{EN DASH}{row.speedup_high:.2f})"
