"""`specdec tune`: measures the cost table afresh."""

from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.costs.folder import TuneFolder
from specdec.costs.store import tune
from specdec.report.tables import format_curves

READS = ("target", "drafter", "also")


def main(config: Config, job: Job) -> None:
    nodes = [config.drafter, *config.also.values()]
    drafters = [drafter for drafter in map(build.build_drafter, nodes) if drafter]
    with TuneFolder(job.folder) as folder, build.cores_turn(config):
        target = build.build_target(config)
        table = tune(target, *drafters)
        table.save(job.folder / "costs.json")
        folder.finish()

    print(f"\nVerify, in ms: {target.describe()}\n{format_curves(table.verify_ms, 'rows')}")
    for drafter in drafters:
        curves = table.draft_ms[drafter.cost_key]
        print(f"\nDraft, in ms: {drafter.name}\n{format_curves(curves, 'width')}")
    print(f"\nSaved in {job.folder / 'costs.json'}, and cached for later runs.")
