"""`specdec run`: decodes prompts with and without drafters, records both, and prints a table."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specdec.analysis.methods import Method, find_methods
from specdec.analysis.records import Runs, read_summary
from specdec.analysis.settings import FLAGS
from specdec.cli import build
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.options.config import check_shared
from specdec.options.schema import Config
from specdec.report.accuracy import accuracy_table
from specdec.report.results import find_results, overview_table, pairs_table
from specdec.report.tables import format_summaries
from specdec.report.traffic import load_table
from specdec.runs.experiment import run_experiment


def main(config: Config, job: Job) -> None:
    configs: dict[str, Config] = {}  # by each arm's folder, within the job's
    for number, overrides in enumerate(job.arms):
        configs |= _with_others(job.compose(overrides), str(number))
    configs = configs or _with_others(config, "")
    check_shared(list(configs.values()))
    conversations = build.read_conversations(config)
    arms = [build.build_arm(part, list(configs.values()), place) for place, part in configs.items()]
    records = run_experiment(
        build.lazy_target(config),
        conversations,
        arms,
        job.folder,
        skip_finished=job.skips_finished(config),
        explain=config.explain,
        record_tokens=config.record_tokens,
    )
    folders = [job.folder / place for place in configs]
    for folder in folders:
        job.tracker.publish(folder, records.skipped)

    tables = _comparison(records) if job.arms else _summaries(folders, records)
    if records.skipped:
        print(f"Finished before, so skipped.\n\n{tables}")
        return
    if not job.arms:
        batches = f", {config.batch_size} at a time" if config.batch_size > 1 else ""
        print(f"\n{build.build_target(config).describe()}")
        print(f"{len(conversations)} prompts{batches}, up to {config.max_tokens} new tokens each")
    print(f"\n{tables}\n\nRecords are in {job.folder}")


def _with_others(config: Config, place: str) -> dict[str, Config]:
    """Each drafter under `also` gets a whole run of its own, in a subfolder."""
    configs = {place: config}
    for name, node in config.also.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecdecError(f"{name!r} under `also` names a folder. Use letters and digits.")
        configs[os.path.join(place, name)] = replace(config, drafter=node, also={}, name=None)
    return configs


def _summaries(folders: Sequence[Path], records: Runs) -> str:
    summaries = [read_summary(folder) for folder in folders]
    methods = find_methods(records)
    method_of = {Path(folder): method for method in methods for folder in method.runs.folder}
    for folder, summary in zip(folders, summaries, strict=True):
        ran = method_of[folder].settings
        summary |= {"gate": ran["gate"], "accept": ran["accept"]}
        summary["drafter"] = ran.get("name", summary["drafter"])
        summary["lossy"] = FLAGS["lossy"] in ran["flags"]
    counts = Counter(summary["drafter"] for summary in summaries)
    for folder, summary in zip(folders[1:], summaries[1:], strict=True):
        if summary["drafter"] and counts[summary["drafter"]] > 1:
            summary["drafter"] += f" (also.{folder.name})"
    return _joined(format_summaries(summaries, methods[0].unit_size), methods)


def _comparison(records: Runs) -> str:
    methods = find_methods(records)
    results = find_results(methods, None)
    tables = overview_table(methods, results[results.pooled], None), pairs_table(methods)
    return _joined("\n\n".join(table.text() for table in tables if table), methods)


def _joined(text: str, methods: Sequence[Method]) -> str:
    further = load_table(methods), accuracy_table(methods)
    return "\n\n".join([text, *(table.text() for table in further if table)])
