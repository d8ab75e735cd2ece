"""`specdec tune`: measures the cost table afresh."""

from specdec.analysis import format_curves
from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.costs import tune
from specdec.errors import SpecdecError

KEEP_THEIR_COSTS = ("generations.jsonl", "summary.json", "trace.json")  # run, replay, trace


def main(config: Config, job: Job) -> None:
    folder = job.folder
    if any((folder / name).exists() for name in KEEP_THEIR_COSTS):
        raise SpecdecError(f"{folder} holds a run or a trace. Choose another output_dir.")
    nodes = [config.drafter, *config.also.values()]
    drafters = [drafter for drafter in map(build.build_drafter, nodes) if drafter]
    build.build_gate(config)  # unused here, but a bad option should never pass in silence
    target = build.build_target(config)
    folder.mkdir(parents=True, exist_ok=True)
    table = tune(target, *drafters)
    table.save(folder / "costs.json")

    print(f"\nVerify, in ms: {target.describe()}\n{format_curves(table.verify_ms, 'rows')}")
    for drafter in drafters:
        curves = table.draft_ms[drafter.cost_key]
        print(f"\nDraft, in ms: {drafter.name}\n{format_curves(curves, 'width')}")
    print(f"\nSaved in {folder / 'costs.json'}, and cached for later runs.")
