"""`specdec replay`: runs a gate over a trace, on any cost table, with no model."""

import functools
from pathlib import Path

from specdec.cli import build
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.options.config import saved_options
from specdec.options.saved import replay_options
from specdec.options.schema import Config
from specdec.report.replays import SOURCES
from specdec.report.tables import drafter_label, format_table
from specdec.store.job import hold
from specdec.store.kinds import TRACE_INDEX
from specdec.traces import Replay, Trace, load_trace, replay
from specdec.traces.folder import ReplayFolder
from specdec.traces.record import NO_GRAMMAR


def main(config: Config, job: Job) -> None:
    if config.trace is None:
        raise SpecdecError("There is no trace to replay. Give trace=DIR, from `specdec trace`.")
    if build.build_rule(config).compares_probs(greedy=False) or config.batch_size > 1:
        raise SpecdecError("Replay is of one sequence at a time under accept=match. Use `run`.")
    if config.grammar.json_schema is not None or config.grammar.regex is not None:
        raise SpecdecError(NO_GRAMMAR)
    gate, costs = build.build_gate(config), build.given_costs(config)
    index = Path(config.trace, TRACE_INDEX)
    trace = _load(index.parent.absolute(), index.stat().st_mtime_ns if index.is_file() else 0)

    with hold(folder := ReplayFolder(job.folder, replay_options(saved_options(config)))):
        result = replay(trace, gate, costs)
        folder.save(result)
    job.tracker.publish(job.folder)
    _show(result, config.costs)
    print(f"Records are in {job.folder}")


def _show(result: Replay, costs: str | None) -> None:
    summary = result.summary()
    table = summary["costs"]
    if table != "measured":
        table = f"{Path(costs or table).name} (hypothetical)"
    cells = {
        "drafter": drafter_label(summary["drafter"], summary["synthetic"]),
        "gate": summary["gate"],
        "costs": table,
        "speed-up": f"{summary['speedup']:.2f}x",
        "tokens/round": f"{summary['tokens_per_round']:.2f}",
        "width 0": f"{summary['width_zero_share']:.0%}",
        "best fixed": f"{summary['best_fixed_speedup']:.2f}x at {summary['best_fixed_width']}",
        "oracle": f"{summary['oracle_speedup']:.2f}x",
        "of oracle": f"{summary['share_of_oracle']:.0%}",
    }
    header, row = list(cells), list(cells.values())
    print(f"\nReplayed, not timed:\n\n{format_table([header, row], labels=3)}\n")
    for part, heading in SOURCES.items():
        print(f"{heading}: {result.sources[part]}.")
    if result.mismatch:
        print(result.mismatch)
    if result.costs.note:
        print(result.costs.note)
    for caveat in summary["doubts"]:
        print(f"Not exact: {caveat}.")


@functools.lru_cache(maxsize=1)
def _load(folder: Path, written: int) -> Trace:
    """Cached, so a sweep's jobs share the trace. `written` is its mtime, to notice a new one."""
    return load_trace(folder)
