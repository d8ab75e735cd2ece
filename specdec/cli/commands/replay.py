"""`specdec replay`: runs a gate over a trace, on any cost table, with no model."""

import functools
from pathlib import Path

from specdec.cli import build
from specdec.cli.config import Config, saved_options
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.options.saved import replay_options
from specdec.report.tables import drafter_label, format_table
from specdec.runs.writer import write_rounds
from specdec.store.kinds import SUMMARY
from specdec.traces import Replay, Trace, load_trace, replay
from specdec.traces.folder import ReplayFolder
from specdec.traces.record import NO_GRAMMAR

READS = ("trace", "gate", "accept", "costs", "foreign_costs", "batch_size", "logger", "wandb")


def main(config: Config, job: Job) -> None:
    if config.trace is None:
        raise SpecdecError("There is no trace to replay. Give trace=DIR, from `specdec trace`.")
    if build.build_rule(config).compares_probs(greedy=False) or config.batch_size > 1:
        raise SpecdecError("Replay is of one sequence at a time under accept=match. Use `run`.")
    if config.grammar.json_schema is not None or config.grammar.regex is not None:
        raise SpecdecError(NO_GRAMMAR)
    gate, costs = build.build_gate(config), build.given_costs(config)
    index = Path(config.trace, "trace.json")
    trace = _load(index.parent.absolute(), index.stat().st_mtime_ns if index.is_file() else 0)

    with ReplayFolder(job.folder, replay_options(saved_options(config))) as folder:
        result = replay(trace, gate, costs)
        folder.start()
        result.costs.save(job.folder / "costs.json")
        write_rounds(job.folder / "rounds.parquet", result.round_rows)
        SUMMARY.write(job.folder / "summary.json", result.summary())
        folder.finish()
    job.tracker.publish(job.folder)
    _show(result, config.costs)
    print(f"Records are in {job.folder}")


def _show(result: Replay, costs: str | None) -> None:
    s = result.summary()
    header = ["drafter", "gate", "costs", "speed-up", "tokens/round", "width 0", "oracle", "share"]
    table = (
        "measured"
        if s["costs"] == "measured"
        else f"{Path(costs or s['costs']).name} (hypothetical)"
    )
    row = [drafter_label(s["drafter"], s["synthetic"]), s["gate"], table]
    row += [f"{s['speedup']:.2f}x", f"{s['tokens_per_round']:.2f}", f"{s['width_zero_share']:.0%}"]
    row += [f"{s['oracle_speedup']:.2f}x", f"{s['share_of_oracle']:.0%}"]
    print(f"\nReplayed, not timed:\n\n{format_table([header, row], labels=3)}\n")
    if result.costs.note:
        print(result.costs.note)
    for doubt in s["doubts"]:
        print(f"Not exact: {doubt}.")


@functools.lru_cache(maxsize=1)
def _load(folder: Path, written: int) -> Trace:
    """Cached, so a sweep's jobs share the trace. `written` is its mtime, to notice a new one."""
    return load_trace(folder)
