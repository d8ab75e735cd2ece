"""`specdec trace`: records what the drafter would propose at every position of the output."""

import shlex

from specdec.cli import build
from specdec.cli.config import Config, saved_options
from specdec.cli.job import Job
from specdec.errors import SpecdecError, check_integer
from specdec.runs import check_lengths
from specdec.runs.inputs import encoder_of, fingerprint, fitting_costs, kernels_of
from specdec.system.cores import taking_turn
from specdec.traces.folder import TraceFolder
from specdec.traces.record import check_traceable, record_trace

READS = (
    *("target", "drafter", "gate", "accept", "costs", "foreign_costs", "prompt", "data"),
    *("image", "skip_finished", *build.REQUEST_OPTIONS),
)
WIDTH = 8  # unless the gate may go wider


def main(config: Config, job: Job) -> None:
    drafter, request = build.build_drafter(config.drafter), build.build_request(config)
    gate, given = build.build_gate(config), build.given_costs(config)
    width, request = max(WIDTH, gate.width), build.with_grammar(request, config)
    check_traceable(request)
    if drafter is None or config.also:
        raise SpecdecError("A trace is of one drafter. Choose it with drafter=, and sweep with -m.")
    if (rule := build.build_rule(config)).compares_probs(greedy=not config.sampling.temperature):
        raise SpecdecError(
            f"Under accept={rule.name} the text depends on the gate, so it cannot be "
            "replayed. Use accept=match."
        )
    if given and given.kind != "measured":
        raise SpecdecError("A trace keeps this machine's costs. Give costs= to `specdec replay`.")
    check_integer("max_tokens", config.max_tokens, 2)
    source, conversations = build.lazy_target(config), build.read_conversations(config)

    with TraceFolder(job.folder, saved_options(config)) as folder:
        if folder.is_finished and not job.skips_finished(config):
            raise SpecdecError(f"{job.folder} holds a trace already. Choose another output_dir.")
        check_lengths(conversations, encoder_of(source))
        inputs = fingerprint(source, drafter, conversations, folder.options, given)
        inputs |= {"width": width, "features": list(gate.needs_features)}  # all that a gate decides
        if folder.is_current(inputs):
            print("Finished before, so skipped.")
            return
        with taking_turn(kernels_of(source).cpu_threads):
            target = source.load()
            costs = fitting_costs(given, target, [drafter])
            costs.prices(drafter.cost_key)  # refuses a table that lacks it, before the long part
            trace = record_trace(
                target, drafter, conversations, request, width, costs, gate.needs_features
            )
        # Its files may have changed since a sweep loaded it.
        folder.start(inputs | {"model_revision": target.revision, "model_digest": target.digest})
        trace.save(job.folder)
        folder.finish()
    positions = sum(len(output.drafts) for output in trace.outputs)
    print(f"\nTraced {drafter.name} at {positions:,} positions, {width} tokens deep.")
    command = f"specdec replay trace={shlex.quote(str(job.folder))}"
    print(trace.about.refusal or f"Replay it with: {command}")
