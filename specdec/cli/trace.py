"""`specdec trace`: records what the drafter would propose at every position of the output."""

import shlex

from specdec.cli import build
from specdec.cli.config import Config, to_yaml
from specdec.cli.default_folder import check_folder
from specdec.cli.job import Job
from specdec.errors import SpecdecError, check_integer
from specdec.files import write_text
from specdec.runs import check_lengths
from specdec.target import prompt_encoder
from specdec.traces.record import record_trace

WIDTH = 8  # unless the gate may go wider
FINISHED = ("trace.json", "config.yaml")


def main(config: Config, job: Job) -> None:
    folder = job.folder
    drafter, request = build.build_drafter(config.drafter), build.build_request(config)
    width, given = max(WIDTH, build.build_gate(config).width), build.given_costs(config)
    if drafter is None or config.also:
        raise SpecdecError("A trace is of one drafter. Choose it with drafter=, and sweep with -m.")
    if config.accept.rule != "match" and config.sampling.temperature:
        raise SpecdecError(
            f"Under accept={config.accept.rule} the text depends on the gate, so it cannot be "
            "replayed. Use accept=match."
        )
    if given and given.kind != "measured":
        raise SpecdecError("A trace keeps this machine's costs. Give costs= to `specdec replay`.")
    check_integer("max_tokens", config.max_tokens, 2)
    if job.skips_finished(config) and all((folder / name).exists() for name in FINISHED):
        check_folder(folder, config)
        print("Finished before, so skipped.")
        return
    if any((folder / name).exists() for name in (*FINISHED, "costs.json")):
        raise SpecdecError(f"{folder} holds a trace or a run. Choose another output_dir.")
    conversations = build.read_conversations(config)
    check_lengths(conversations, prompt_encoder(config.target.path))

    target = build.build_target(config)
    costs = build.fitting_costs(given, target, [drafter])
    costs.prices(drafter.cost_key)  # refuses a table that lacks the drafter, before the long part
    folder.mkdir(parents=True, exist_ok=True)
    trace = record_trace(target, drafter, conversations, request, width, costs)
    trace.save(folder)
    write_text(folder / "config.yaml", to_yaml(config))
    positions = sum(len(output.drafts) for output in trace.outputs)
    print(f"\nTraced {drafter.name} at {positions:,} positions, {width} tokens deep.")
    print(f"Replay it with: specdec replay trace={shlex.quote(str(folder))}")
