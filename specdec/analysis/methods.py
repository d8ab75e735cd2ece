"""Sorts runs into methods, and refuses those whose baselines cannot be compared.

A method is a drafter, a gate and a rule with all their settings. Its runs differ only in their
seed, their repeat or their prompts, and are pooled.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from specdec.analysis.records import Runs
from specdec.costs.table import CostTable, TablePrices
from specdec.errors import SpecdecError
from specdec.options.schema import CLASS_GROUPS, FIELDS, find_option
from specdec.store.kinds import COSTS

MUST_AGREE = ("hardware", "device", "mlx", "kernel_version", "model_revision")
# What else a method's runs must share. A label shows one only if nothing else tells it apart.
MADE_FROM = {
    "commit": "commit",
    "source_digest": "source",
    "code_digest": "code",
    "model_digest": "model",
    "data_digest": "data",
    "costs_digest": "table",
}
# The options that tell methods apart. Each is read from the manifest, if that records its outcome.
SETTINGS = {name: found for name, found in FIELDS.items() if found.effect in ("method", "decoding")}
FROM_MANIFEST = [found.recorded_as for found in SETTINGS.values() if found.recorded_as]
FLAGS = {
    "synthetic": "not a real drafter",
    "lossy": "lossy",
    "weights_expanded": "expanded weights",
}
SHORT_NAMES = {
    "sampling.": "",
    "target.": "",
    "chat.template_kwargs.": "",
    "drafter.acceptance": "acceptance",
}
OTHER = "other"  # the task of prompts with no category, beside some that have one

Settings = dict[str, Any]


@dataclass(frozen=True)
class Method:
    label: str
    settings: Settings
    runs: pd.DataFrame
    generations: pd.DataFrame
    rounds: pd.DataFrame

    @property
    def first(self) -> pd.Series:
        return self.runs.iloc[0]

    @property
    def plain_settings(self) -> Settings:
        """The settings on which the speed of plain decoding depends."""
        return {key: value for key, value in self.settings.items() if _changes_plain(key)}

    @cached_property
    def costs(self) -> CostTable:
        return CostTable.load(Path(self.first.folder, COSTS))

    @property
    def prices(self) -> TablePrices | None:
        """Prices for its rounds. None if it was batched, had a grammar or lacks measured costs."""
        table, key = self.costs, self.first.get("drafter_key")
        is_simple = self.settings.get("batch_size", 1) == 1 and "grammar" not in self.settings
        is_priced = table.kind == "measured" and key in table.draft_ms
        return table.prices(key) if is_simple and is_priced and len(self.rounds) else None

    def took_turns_with(self, other: "Method") -> bool:
        """Whether the two were arms of the same runs, and so felt the same drift."""
        ours, theirs = (method.runs.reindex(columns=["job"]).job for method in (self, other))
        return bool(ours.notna().all()) and set(ours) == set(theirs)

    @cached_property
    def tasks(self) -> dict[str, pd.DataFrame]:
        """Its generations by task, in the order in which they first appear."""
        return {str(task): rows for task, rows in self.generations.groupby("task", sort=False)}


def find_methods(runs: Runs) -> list[Method]:
    rows = runs.runs.to_dict("records")
    _check_machines(rows)
    for row, name in zip(rows, short_names([row.get("config.costs") for row in rows]), strict=True):
        row["config.costs"] = name
    groups: dict[frozenset[Any], list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(frozenset(_settings(row).items()), []).append(index)
    settings = [_settings(rows[indices[0]]) for indices in groups.values()]

    generations = _with_tasks(runs)
    methods = []
    for label, shared, indices in zip(labels(settings), settings, groups.values(), strict=True):
        chosen = runs.runs.iloc[indices]
        frames = (frame[frame.run.isin(chosen.run)] for frame in (generations, runs.rounds))
        methods.append(Method(label, shared, chosen, *frames))
    _check_prompts(methods, generations)
    return methods


def fixed_depth(row: Mapping[Any, Any]) -> int | None:
    """The depth of a run or a replay whose gate drafts chains of one depth, or else None."""
    width, nodes = row.get("config.gate.width"), row.get("config.gate.nodes")
    is_fixed = str(row["gate"]).partition(" ")[0] == "fixed"
    is_chain = pd.isna(nodes) or nodes == 0
    return int(row["config.gate.width"]) if is_fixed and is_chain and pd.notna(width) else None


def short_names(paths: list[Any]) -> list[str]:
    """The shortest suffixes that tell the paths apart. A missing path gets an empty name."""
    parts = [Path(path).parts if isinstance(path, str) else () for path in paths]

    def end(path: tuple[str, ...]) -> str:
        sizes = range(1, len(path) + 1)
        fit = (n for n in sizes if all(other == path or other[-n:] != path[-n:] for other in parts))
        return str(Path(*path[-next(fit, 0) :])) if path else ""

    return list(map(end, parts))


def comparable_groups(runs: Runs) -> list[Runs]:
    """The runs, grouped by machine, model and prompts. Any replays go with the first."""
    keys = runs.runs.reindex(columns=[*MUST_AGREE, "prompt_hash"]).map(str)
    return [
        replace(
            runs,
            runs=(chosen := runs.runs.loc[group.index]),
            generations=runs.generations[runs.generations.run.isin(chosen.run)],
            rounds=runs.rounds[runs.rounds.run.isin(chosen.run)],
            replays=runs.replays[: 0 if number else None],
        )
        for number, (_, group) in enumerate(keys.groupby(list(keys), sort=False))
    ]


def find_baseline(methods: list[Method], name: str) -> Method:
    """By a run's name, its path, or its method's label."""
    path = Path(name).expanduser().resolve()
    for method in methods:
        folders = (Path(folder).resolve() for folder in method.runs.folder)
        if name == method.label or Path(name).as_posix() in set(method.runs.run) or path in folders:
            return method
    known = ", ".join(method.first.run for method in methods[:12])
    raise SpecdecError(f"baseline={name} names none of these runs. Choose one, such as: {known}.")


def labels(settings: list[Settings], without: Iterable[str] = ()) -> list[str]:
    """Each has its name, or else its drafter and gate, and whatever else tells it from the rest."""
    found = []
    for method in settings:
        namesakes = [other for other in settings if other.get("name") == method.get("name")]
        found.append(_label(method, namesakes, set(without)))
    for key, name in MADE_FROM.items():
        values = [method.get(key) for method in settings]
        pairs = set(zip(found, values, strict=True))
        mixed = {text for text, value in pairs if any(t == text and v != value for t, v in pairs)}
        found = [
            f"{text}, {name} {str(value or 'unknown')[:7]}" if text in mixed else text
            for text, value in zip(found, values, strict=True)
        ]
    if without:
        return found
    return [
        f"{text} #{found[: i + 1].count(text)}" if found.count(text) > 1 else text
        for i, text in enumerate(found)
    ]


def _label(method: Settings, peers: list[Settings], without: set[str]) -> str:
    def differs(key: str, others: list[Settings]) -> bool:
        return any(other.get(key) != method[key] for other in others)

    classes = [key for key in CLASS_GROUPS if method[key] and key not in without]
    if "name" in method:
        parts = [method["name"], *(method[key] for key in classes if differs(key, peers))]
    else:
        parts = [method[key] for key in classes if (key, method[key]) != ("accept", "match")]
    hidden = {"name", "flags", "revision", *CLASS_GROUPS, *MADE_FROM, *without}
    for key in sorted(method.keys() - hidden):
        # The options of a drafter, a gate or a rule count only against the same one's.
        group = key.partition(".")[0]
        alike = [p for p in peers if group not in CLASS_GROUPS or p[group] == method[group]]
        if differs(key, alike):
            parts.append(f"{_short(key)}={method[key]}")
    return ", ".join(map(str, parts)) + method["flags"]


def _changes_plain(setting: str) -> bool:
    recorded = [found for found in SETTINGS.values() if found.recorded_as == setting]
    found = recorded[0] if recorded else find_option(setting)
    return setting in ("commit", "source_digest") or bool(found and found.effect == "decoding")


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
        names = short_names([next(iter(row.dropna()), None) for _, row in sources.iterrows()])
        of_hash = dict(zip(by_run.prompt_hash, names, strict=True))
        task = task.mask(task == "", g.prompt_hash.map(of_hash))
    return g.assign(task=task.replace("", OTHER) if (task != "").any() else task)


def _settings(row: Mapping[Any, Any]) -> Settings:
    given = {key: value for key, value in row.items() if isinstance(value, list) or pd.notna(value)}
    drafter = given.get("drafter", "none")
    flags = [text for key, text in FLAGS.items() if given[key]]
    settings: Settings = {
        "drafter": drafter,
        "gate": given.get("gate"),
        "accept": given["accept"],
        "flags": f" ({', '.join(flags)})" if flags else "",
        "revision": given.get("drafter_key"),  # differs once a drafter is retrained
    }
    settings |= {key: _plain(given[key]) for key in (*FROM_MANIFEST, *MADE_FROM) if key in given}
    for key, value in given.items():
        name = key.removeprefix("config.")
        found = find_option(name) if name != key else None
        unused = ".recipe." in name or (drafter == "none" and name.startswith("gate."))
        if found and found.effect in ("method", "decoding") and not (found.recorded_as or unused):
            settings[name] = _plain(value)
    if settings["costs"] != "measured":
        settings["costs"] = f"{given['config.costs']} (hypothetical)"
    return settings


def _plain(value: Any) -> Hashable:
    """A hashable value. Whole numbers become ints again, since pandas makes floats beside NaN."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, list) else value


def _short(key: str) -> str:
    for long, short in SHORT_NAMES.items():
        key = key.replace(long, short)
    return key


def _check_machines(rows: list[dict[Any, Any]]) -> None:
    first = rows[0]
    for row in rows:
        for key in MUST_AGREE:
            if row.get(key) != first.get(key):
                cause = f"{key} is {first.get(key)!r} in one and {row.get(key)!r} in the other"
                raise _not_comparable(first["run"], row["run"], cause)


def _check_prompts(methods: list[Method], generations: pd.DataFrame) -> None:
    """Each task must stand for one set of prompts, and every method must have met them all."""
    cause = "their prompts differ (prompt_hash)"
    for _, files in generations.drop_duplicates(["task", "prompt_hash"]).groupby("task"):
        if len(files) > 1:
            raise _not_comparable(files.run.iloc[0], files.run.iloc[1], cause)
    for method in methods:
        if set(method.runs.prompt_hash) != set(methods[0].runs.prompt_hash):
            raise _not_comparable(methods[0].first.run, method.first.run, cause)


def _not_comparable(one: str, other: str, cause: str) -> SpecdecError:
    return SpecdecError(
        f"The baselines of the runs {one} and {other} are not comparable: {cause}. "
        "Report them apart, or set report.split=true."
    )
