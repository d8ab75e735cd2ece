"""Sorts runs into methods, and refuses those whose baselines cannot be compared.

A method is a drafter, a gate and a rule with all their settings. Its runs differ only in their
seed, their repeat or their prompts, and are pooled.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from specdec.analysis import names as naming
from specdec.analysis.records import Runs
from specdec.analysis.settings import Settings, as_run, asked_settings, changes_plain
from specdec.analysis.speedups import unit_size
from specdec.costs.table import CostTable, TablePrices
from specdec.errors import SpecdecError
from specdec.store.kinds import COSTS

MUST_AGREE = ("hardware", "device", "mlx", "kernel_version")
OTHER = "other"  # the task of prompts with no category, beside some that have one
MAX_CHOICES = 12  # that a refusal lists


@dataclass(frozen=True)
class Method:
    settings: Settings
    runs: pd.DataFrame
    generations: pd.DataFrame
    rounds: pd.DataFrame
    label: str = ""  # its name and its group, which no other method of the report has
    name: str = ""  # as in "MTP, fixed 3", which no other method of its group has
    group: str = ""  # what sets its plain decoding apart, as in "SmolLM2-360M, T=0.7"
    setup: str = ""  # the details that its name leaves out
    aliases: tuple[str, ...] = ()  # what a user may call it, from the most to the least specific
    task_order: Sequence[str] = ()
    unit_size: int = 1  # the conversations in each of its timed units

    @cached_property
    def first(self) -> pd.Series:
        return self.runs.iloc[0]

    @property
    def plain_settings(self) -> Settings:
        """The settings on which the speed of plain decoding depends."""
        return {key: value for key, value in self.settings.items() if changes_plain(key)}

    @property
    def group_aliases(self) -> list[str]:
        return [self.group, *self.group.split(", "), self.settings["model"]]

    @property
    def is_batched(self) -> bool:
        return self.first.get("batch_size", 1) > 1

    @cached_property
    def costs(self) -> CostTable:
        return CostTable.load(Path(self.first.folder, COSTS))

    @property
    def prices(self) -> TablePrices | None:
        """Prices for its rounds. None if it was batched, had a grammar or lacks measured costs."""
        table, key = self.costs, self.first.get("drafter_key")
        is_simple = not self.is_batched and not {"grammar", "load.rate"} & self.settings.keys()
        is_priced = table.kind == "measured" and key in table.draft_ms
        return table.prices(key) if is_simple and is_priced and len(self.rounds) else None

    @cached_property
    def jobs(self) -> frozenset[str]:
        """The jobs that it was an arm of. It is empty if any run did not record one."""
        jobs = self.runs.reindex(columns=["job"]).job
        return frozenset(jobs if jobs.notna().all() else ())

    def took_turns_with(self, other: "Method") -> bool:
        """Whether the two were arms of the same runs, and so felt the same drift."""
        return bool(self.jobs) and self.jobs == other.jobs

    def has_load_of(self, other: "Method") -> bool:
        """If not, their waits differ by the load, and a ratio of the two would say nothing."""
        return self.settings.get("load.rate") == other.settings.get("load.rate")

    @cached_property
    def tasks(self) -> dict[str, pd.DataFrame]:
        """Its generations by task, in the report's order."""
        by_task = dict(list(self.generations.groupby("task")))
        return {task: by_task[task] for task in self.task_order if task in by_task}


def find_methods(
    runs: Runs, names: Mapping[str, str] | None = None, order: Sequence[str] = ()
) -> list[Method]:
    """`names` renames methods, tasks and targets. Those in `order` come first, in that order."""
    rows, names = _rows(runs), names or {}
    indices = defaultdict(list)
    for index, row in enumerate(rows):
        indices[frozenset(asked_settings(row).items())].append(index)
    asked = [dict(settings) for settings in indices]

    generations = _with_tasks(runs)
    _check_tasks(generations)
    old_tasks = list(generations.task.unique())
    generations["task"] = generations.task.map(lambda task: names.get(task, task))
    chosen = [runs.runs.iloc[places] for places in indices.values()]
    frames = (_split(frame, chosen) for frame in (generations, runs.rounds))
    methods = [
        Method(as_run(settings, outputs, rounds), its_runs, outputs, rounds)
        for settings, its_runs, outputs, rounds in zip(asked, chosen, *frames, strict=True)
    ]
    _check_prompts(methods)
    methods = _named(methods, naming.setups(asked))
    if names:
        methods = _named([_renamed(method, names) for method in methods])
    old_tasks.sort(key=lambda task: naming.rank([task, names.get(task, task)], order))
    tasks = list(dict.fromkeys(names.get(task, task) for task in old_tasks))
    methods.sort(key=lambda m: [naming.rank(each, order) for each in (m.group_aliases, m.aliases)])
    sized = zip(methods, _unit_sizes(methods), strict=True)
    return [replace(method, task_order=tasks, unit_size=size) for method, size in sized]


def comparable_groups(runs: Runs) -> list[Runs]:
    """The runs, grouped by machine, model and prompts. Any replays go with the first."""
    keys = runs.runs.reindex(columns=[*MUST_AGREE, "model_revision", "prompt_hash"]).map(str)
    groups = [runs.runs.loc[group.index] for _, group in keys.groupby(list(keys), sort=False)]
    frames = (_split(frame, groups) for frame in (runs.generations, runs.rounds))
    return [
        Runs(runs.folder, group, outputs, rounds, runs.replays[: 0 if number else None])
        for number, (group, outputs, rounds) in enumerate(zip(groups, *frames, strict=True))
    ]


def find_baseline(methods: list[Method], name: str) -> Method:
    """By a run's name or its path, or by any name that only one method has."""
    path, run = Path(name).expanduser().resolve(), Path(name).as_posix()
    for method in methods:
        folders = (Path(folder).resolve() for folder in method.runs.folder)
        if name == method.label or run in set(method.runs.run) or path in folders:
            return method
    called = [method for method in methods if name in method.aliases]
    if len(called) == 1:
        return called[0]
    known = ", ".join(method.first.run for method in (called or methods)[:MAX_CHOICES])
    how_many = "several" if called else "none"
    raise SpecdecError(
        f"baseline={name} names {how_many} of these runs. Choose one, such as: {known}."
    )


def known_names(methods: Iterable[Method]) -> set[str]:
    """All that `names` and `order` may call these methods, their groups and their tasks."""
    return {name for m in methods for name in (*m.aliases, *m.group_aliases, *m.task_order)}


def _rows(runs: Runs) -> list[dict[Any, Any]]:
    """The runs, with short names for their models and cost tables. A model may have been moved."""
    rows = runs.runs.to_dict("records")
    first_of: dict[Any, dict[Any, Any]] = {}  # by model
    for row in rows:
        _check_agree(rows[0], row, MUST_AGREE)
        _check_agree(first_of.setdefault(str(row.get("model")), row), row, ["model_revision"])
    path_of = {row["model_revision"]: row.get("model") for row in reversed(rows)}
    models = naming.short_paths([path_of[row["model_revision"]] for row in rows])
    tables = naming.short_paths([row.get("config.costs") for row in rows])
    return [
        row | {"model": model, "config.costs": table}
        for row, model, table in zip(rows, models, tables, strict=True)
    ]


def _split(frame: pd.DataFrame, parts: Sequence[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The frame's rows for each of these sets of runs."""
    places = frame.groupby("run", observed=True).indices
    for runs in parts:
        yield frame.iloc[np.concatenate([places.get(run, np.zeros(0, int)) for run in runs.run])]


def _unit_sizes(methods: Sequence[Method]) -> list[int]:
    """Arms that took turns share their units, so a batch or a load in any of them counts."""
    keys = [method.jobs or number for number, method in enumerate(methods)]
    widest = dict.fromkeys(keys, 1)
    loaded = set()
    for key, method in zip(keys, methods, strict=True):
        if method.is_batched:
            widest[key] = max(widest[key], int(method.first.batch_size))
        if method.settings.get("load.rate"):
            loaded.add(key)
    return [unit_size(widest[key], key in loaded) for key in keys]


def _named(methods: Sequence[Method], also: Sequence[str] = ()) -> list[Method]:
    """Gives each its names, and keeps any that it had as aliases. `also` has one more for each."""
    settings = [method.settings for method in methods]
    groups, setups = naming.group_titles(settings), naming.setups(settings)
    names = naming.method_names(settings, groups)
    labels, named = naming.labels(settings, names, groups), []
    for i, method in enumerate(methods):
        aliases = labels[i], setups[i], *also[i : i + 1], *method.runs.run, names[i]
        aliases += method.settings.get("name", names[i]), *method.aliases
        aliases += naming.drafter_title(method.settings), method.settings["drafter"]
        aliases += (method.settings["gate"] or "none",)
        titled = replace(method, label=labels[i], name=names[i], group=groups[i])
        named.append(replace(titled, setup=setups[i], aliases=aliases))
    return named


def _renamed(method: Method, names: Mapping[str, str]) -> Method:
    model = method.settings["model"]
    settings = method.settings | {"model": names.get(model, model)}
    if name := next((names[alias] for alias in method.aliases if alias in names), None):
        settings["name"] = name
    return replace(method, settings=settings)


def _with_tasks(runs: Runs) -> pd.DataFrame:
    """The generations, with `task` made consistent across the runs that share prompts.

    If several files have no categories, each file's name becomes its task.
    """
    by_run = runs.runs.set_index("run")
    g = runs.generations.assign(prompt_hash=runs.generations.run.map(by_run.prompt_hash))
    named = g.task.where(g.task != g.category).groupby([g.prompt_hash, g.category])
    task = named.transform("first").fillna(g.category)
    if g.prompt_hash[task == ""].nunique() > 1:
        sources = by_run.reindex(columns=["config.data.path", "config.data.name"])
        files = [next(iter(row.dropna()), None) for _, row in sources.iterrows()]
        of_hash = dict(zip(by_run.prompt_hash, naming.short_paths(files), strict=True))
        task = task.mask(task == "", g.prompt_hash.map(of_hash))
    return g.assign(task=task.replace("", OTHER) if (task != "").any() else task)


def _check_agree(first: Mapping[Any, Any], row: Mapping[Any, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if row.get(key) != first.get(key):
            cause = f"{key} is {first.get(key)!r} in one and {row.get(key)!r} in the other"
            raise _not_comparable(first["run"], row["run"], cause)


def _check_tasks(generations: pd.DataFrame) -> None:
    """Each task must stand for one set of prompts."""
    for _, files in generations.drop_duplicates(["task", "prompt_hash"]).groupby("task"):
        if len(files) > 1:
            raise _not_comparable(files.run.iloc[0], files.run.iloc[1])


def _check_prompts(methods: list[Method]) -> None:
    """Every method must have met them all."""
    for method in methods:
        if set(method.runs.prompt_hash) != set(methods[0].runs.prompt_hash):
            raise _not_comparable(methods[0].first.run, method.first.run)


def _not_comparable(
    one: str, other: str, cause: str = "their prompts differ (prompt_hash)"
) -> SpecdecError:
    return SpecdecError(
        f"The baselines of the runs {one} and {other} are not comparable: {cause}. "
        "Report them apart, or set report.split=true."
    )
