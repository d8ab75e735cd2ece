"""`specdec run`: decodes prompts with and without drafters, records both, and prints a table."""

import re
from dataclasses import replace
from pathlib import Path

from specdec.analysis import format_summaries
from specdec.cli import build
from specdec.cli.config import Config, saved_options
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.runs import Arm, run_experiment

READS = (
    *("target", "drafter", "also", "gate", "accept", "costs", "foreign_costs", "prompt", "data"),
    *("grammar", "image", "batch_size", "skip_finished", "logger", "wandb", *build.REQUEST_OPTIONS),
)


def main(config: Config, job: Job) -> None:
    arms = [
        Arm(build.build_drafter(part.drafter), folder, saved_options(part))
        for folder, part in _parts(config, job.folder).items()
    ]
    conversations = build.read_conversations(config)
    outcome = run_experiment(
        build.lazy_target(config),
        arms,
        conversations,
        build.with_grammar(build.build_request(config), config),
        gate=build.build_gate(config),
        accept=build.build_rule(config),
        costs=build.given_costs(config),
        batch_size=config.batch_size,
        skip_finished=job.skips_finished(config),
    )
    for arm in arms:
        job.tracker.publish(arm.folder, outcome.skipped)

    table = format_summaries(outcome.summaries)
    if outcome.skipped:
        print(f"Finished before, so skipped.\n\n{table}")
        return
    batches = f", {config.batch_size} at a time" if config.batch_size > 1 else ""
    print(f"\n{build.build_target(config).describe()}")
    print(f"{len(conversations)} prompts{batches}, up to {config.max_tokens} new tokens each")
    print(f"\n{table}\n\nRecords are in {job.folder}")


def _parts(config: Config, folder: Path) -> dict[Path, Config]:
    """Each drafter under `also` gets a whole run of its own, in a subfolder."""
    parts = {folder: config}
    for name, node in config.also.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecdecError(f"{name!r} under `also` names a folder. Use letters and digits.")
        parts[folder / name] = replace(config, drafter=node, also={})
    return parts
