"""`specdec tune`: measures the cost table afresh."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from specdec.cli import build
from specdec.cli.job import Job
from specdec.costs import CostTable
from specdec.costs.store import tune
from specdec.errors import SpecdecError
from specdec.options.schema import Config
from specdec.report.tables import format_curves
from specdec.store.job import JobFolder, hold
from specdec.store.kinds import TUNING


class TuneFolder(JobFolder):
    """Any tuning may replace a table that was measured, but never one that somebody wrote."""

    kind = TUNING

    def saved_options(self) -> dict[str, Any] | None:
        with suppress(SpecdecError):
            return {} if CostTable.load(self.first_file).kind == "measured" else None
        return None


def main(config: Config, job: Job) -> None:
    nodes = [config.drafter, *config.also.values()]
    chosen = [build.choose_drafter(replace(config, drafter=node)) for node in nodes]
    drafters = [drafter for _, drafter in chosen if drafter]
    with hold(folder := TuneFolder(job.folder, {}), threads=build.thread_count(config)):
        target = build.build_target(config)
        table = tune(target, *drafters)
        table.save(folder.first_file)
        folder.finish()

    print(f"\nVerify, in ms: {target.describe()}\n{format_curves(table.verify_ms, 'rows')}")
    for drafter in drafters:
        curves = table.draft_ms[drafter.cost_key]
        print(f"\nDraft, in ms: {drafter.name}\n{format_curves(curves, 'width')}")
    print(f"\nSaved in {folder.first_file}, and cached for later runs.")
