"""`specdec trace`: records what the drafter would propose at every position of the output."""

import shlex

from specdec.cli import build
from specdec.cli.job import Job
from specdec.options.schema import Config
from specdec.traces.record import record_trace


def main(config: Config, job: Job) -> None:
    conversations, arm = build.read_conversations(config), build.build_arm(config)
    target, skips = build.lazy_target(config), job.skips_finished(config)
    trace = record_trace(target, conversations, arm, job.folder, skip_finished=skips)
    if trace.skipped:
        print("Finished before, so skipped.")
        return
    about, positions = trace.about, sum(len(output.drafts) for output in trace.outputs)
    print(f"\nTraced {about.drafter} at {positions:,} positions, {about.width} tokens deep.")
    command = f"specdec replay trace={shlex.quote(str(job.folder))}"
    print(trace.about.refusal or f"Replay it with: {command}")
