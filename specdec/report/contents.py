"""What a report holds, before any of it is written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypedDict

import pandas as pd

from specdec.analysis.methods import MAX_CHOICES, find_baseline, find_methods, known_names
from specdec.analysis.records import Runs
from specdec.errors import SpecdecError
from specdec.report import figures
from specdec.report.accuracy import accuracy_table
from specdec.report.canvas import Canvas, styled
from specdec.report.headroom import headroom_table
from specdec.report.latex import latex_table
from specdec.report.markup import Table
from specdec.report.prefill import prefill_table
from specdec.report.rejections import cause_table, class_table, position_table
from specdec.report.replays import replay_names, replay_table
from specdec.report.results import find_results, pairs_table, run_tables
from specdec.report.styles import DEFAULT, find_style
from specdec.report.traffic import load_table

# Each gives None if the runs hold nothing for it.
FURTHER_TABLES = (
    prefill_table,
    pairs_table,
    load_table,
    accuracy_table,
    cause_table,
    class_table,
    position_table,
    headroom_table,
)


class ReportOptions(TypedDict, total=False):
    """The options of `specdec report`."""

    baseline: str | None  # the run to compare the others with, in place of plain decoding
    seen: str | Collection[str]  # the tasks that a drafter was trained on
    names: Mapping[str, str]  # new names for methods, tasks and targets
    order: str | Sequence[str]  # the methods, tasks and targets that come first
    style: str  # acl, icml or neurips


class Contents:
    def __init__(self, runs: Runs, options: ReportOptions) -> None:
        if unknown := options.keys() - ReportOptions.__optional_keys__:
            known = ", ".join(ReportOptions.__annotations__)
            raise SpecdecError(f"Unknown option {min(unknown)!r}. Choose from: {known}.")
        self.runs, self.style = runs, find_style(options.get("style") or DEFAULT)
        self._names = names = names_of(options)
        self._order = order = as_texts(options.get("order"))
        if names or order:
            _check_names(runs, names, order)
        self.methods = find_methods(runs, names, order) if len(runs.runs) else []
        self._seen = {names.get(task, task) for task in as_texts(options.get("seen"))}
        baseline = options.get("baseline")
        is_plain = baseline in (None, "plain") or not self.methods
        self._baseline = None if is_plain else find_baseline(self.methods, str(baseline))

    @cached_property
    def over_plain(self) -> pd.DataFrame:
        return find_results(self.methods, None)

    @cached_property
    def results(self) -> pd.DataFrame:
        """Against the baseline."""
        return find_results(self.methods, self._baseline) if self._baseline else self.over_plain

    def tables(self) -> Iterator[Table]:
        if self.methods:
            if unknown := self._seen - set(self.results.task):
                tasks = ", ".join(self.results.task.unique())
                raise SpecdecError(
                    f"report.seen names no task {min(unknown)!r}. Choose from: {tasks}."
                )
            results = self.over_plain, self.results
            yield from run_tables(self.methods, *results, self._baseline, self._seen)
            yield from filter(None, (make(self.methods) for make in FURTHER_TABLES))
        if len(self.runs.replays):
            yield replay_table(self.runs.replays, self._names, self._order)

    def latex(self, table: Table) -> str:
        """In print, a target's name heads its rows, and is not repeated in each."""
        names = {method.label: (method.group, method.name) for method in self.methods}
        has_sections = 1 < len({method.group for method in self.methods}) < len(names)
        is_by_method = table.header[0] == "Method"
        shaped = table.in_sections(names) if has_sections and is_by_method else table
        return latex_table(shaped, self.style)

    def figure(self, name: str) -> Canvas | None:
        """None if the runs hold nothing for it."""
        draw = {draw.__name__: draw for draw in figures.FIGURES}.get(name)
        if not (draw and self.methods):
            return None
        with styled(self.style):
            pooled = self.over_plain[self.over_plain.pooled].set_index("method")
            return draw(self.methods, pooled, self.style)

    def options(self) -> pd.DataFrame:
        """A row for each method, by its label: its other names, and its options as it ran."""
        rows = {}
        for method in self.methods:
            recorded = {"target": method.settings["model"]} | {
                key: method.settings[key] for key in ("drafter", "gate", "accept")
            }
            values = method.runs.filter(regex=r"^config\.").dropna(axis=1).map(str)
            shared = values.columns[(values == values.iloc[0]).all()]
            names = {"name": method.name, "group": method.group, "setup": method.setup}
            rows[method.label] = names | recorded | method.first[shared].to_dict()
        return pd.DataFrame.from_dict(rows, orient="index")


def names_in(runs: Runs, names: Mapping[str, str]) -> set[str]:
    """All that these runs' methods, tasks and targets go by, before and after the renaming."""
    known = replay_names(runs.replays)
    if len(runs.runs):
        known |= known_names(find_methods(runs)) | known_names(find_methods(runs, names))
    return known | {new for old, new in names.items() if old in known}


def _check_names(runs: Runs, names: Mapping[str, str], order: Sequence[str]) -> None:
    known = names_in(runs, names)
    for option, asked in [("report.names", names), ("report.order", order)]:
        if unknown := set(asked) - known:
            methods = find_methods(runs) if len(runs.runs) else []
            choices = [*dict.fromkeys(method.name for method in methods)][:MAX_CHOICES]
            choices += [task for method in methods[:1] for task in method.task_order if task]
            choices += sorted(replay_names(runs.replays))
            raise SpecdecError(
                f"{option} has {min(unknown)!r}, which is no method, task or target of these "
                f"runs. Choose from: {'; '.join(choices[: 2 * MAX_CHOICES])}."
            )


def as_texts(given: str | Collection[str] | None) -> list[str]:
    """Hydra reads a name such as 0 as a number."""
    return [str(given)] if isinstance(given, str | int) else list(map(str, given or ()))


def names_of(options: ReportOptions) -> dict[str, str]:
    names = options.get("names") or {}
    is_mapping = isinstance(names, Mapping)
    if not is_mapping or not all(
        isinstance(n, str | int) and str(n).strip() for n in names.values()
    ):
        raise SpecdecError("report.names gives each old name a new one, as in {mtp:Ours,qa:QA}.")
    return {str(old): str(new) for old, new in names.items()}
