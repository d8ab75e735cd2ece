"""`specdec run`: decodes prompts with and without drafters, records both, and prints a table."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from specdec.analysis.methods import find_methods
from specdec.analysis.records import read_runs
from specdec.cli import build
from specdec.cli.config import Config, saved_options
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.report.accuracy import accuracy_table
from specdec.report.results import find_results, overview_table, pairs_table
from specdec.report.tables import format_summaries
from specdec.report.traffic import load_table
from specdec.runs import Arm, Outcome, run_experiment

READS = (
    *("target", "drafter", "also", "gate", "accept", "costs", "foreign_costs", "prompt", "data"),
    *("grammar", "image", "batch_size", "load", "explain", "skip_finished", "logger", "wandb"),
    *build.REQUEST_OPTIONS,
)


def main(config: Config, job: Job) -> None:
    parts = _compared(job) if job.arms else _with_others(config, job.folder)
    arms = [_arm(folder, part, list(parts.values())) for folder, part in parts.items()]
    conversations = build.read_conversations(config)
    outcome = run_experiment(
        arms, conversations, skip_finished=job.skips_finished(config), explain=config.explain
    )
    for arm in arms:
        job.tracker.publish(arm.folder, outcome.skipped)

    tables = _tables(arms, outcome, job)
    if outcome.skipped:
        print(f"Finished before, so skipped.\n\n{tables}")
        return
    if not job.arms:
        batches = f", {config.batch_size} at a time" if config.batch_size > 1 else ""
        print(f"\n{build.build_target(config).describe()}")
        print(f"{len(conversations)} prompts{batches}, up to {config.max_tokens} new tokens each")
    print(f"\n{tables}\n\nRecords are in {job.folder}")


def _arm(folder: Path, config: Config, beside: Sequence[Config]) -> Arm:
    return Arm(
        folder,
        build.lazy_target(config, beside),
        build.with_grammar(build.build_request(config), config),
        build.build_drafter(config.drafter),
        build.build_gate(config),
        build.build_rule(config),
        build.given_costs(config),
        config.batch_size,
        config.load.rate,
        saved_options(config),
    )


def _with_others(config: Config, folder: Path) -> dict[Path, Config]:
    """Each drafter under `also` gets a whole run of its own, in a subfolder."""
    parts = {folder: config}
    for name, node in config.also.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecdecError(f"{name!r} under `also` names a folder. Use letters and digits.")
        parts[folder / name] = replace(config, drafter=node, also={})
    return parts


def _compared(job: Job) -> dict[Path, Config]:
    """The arms of --compare are numbered, as a sweep's jobs are."""
    first, *others = configs = list(map(job.compose, job.arms))
    for name in (
        "data",
        "image",
        "chat",
        "target.path",
        "output_dir",
        "explain",
        "logger",
        "wandb",
    ):
        if any(attrgetter(name)(other) != attrgetter(name)(first) for other in others):
            raise SpecdecError(f"The arms of one run must share {name}. Sweep over it with -m.")
    parts: dict[Path, Config] = {}
    for number, config in enumerate(configs):
        parts |= _with_others(config, job.folder / str(number))
    return parts


def _told_apart(
    arms: Sequence[Arm], summaries: Sequence[Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """Drafters of one name also get their keys under `also`."""
    counts = Counter(summary["drafter"] for summary in summaries)
    named = list(summaries)
    for i, arm in enumerate(arms[1:], 1):
        if (name := named[i]["drafter"]) and counts[name] > 1:
            named[i] = {**named[i], "drafter": f"{name} (also.{arm.folder.name})"}
    return named


def _tables(arms: Sequence[Arm], outcome: Outcome, job: Job) -> str:
    texts = [] if job.arms else [format_summaries(_told_apart(arms, outcome.summaries))]
    if job.arms or outcome.summaries[0].keys() & {"load", "accuracy"}:
        methods = find_methods(read_runs(job.folder, False, [arm.folder for arm in arms]))
        tables = [load_table(methods), accuracy_table(methods)]
        if job.arms:
            results = find_results(methods, None)
            tables[:0] = (
                overview_table(methods, results[results.pooled], None),
                pairs_table(methods),
            )
        texts += [table.text() for table in tables if table]
    return "\n\n".join(texts)
