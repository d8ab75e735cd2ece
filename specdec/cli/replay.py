"""`specdec replay`: runs a gate over a trace, on any cost table, with no model."""

import functools
import logging
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from specdec.analysis.tables import format_table
from specdec.cli import build
from specdec.cli.config import Config, to_yaml
from specdec.cli.default_folder import check_folder
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.files import write_json, write_text
from specdec.run_files import FORMAT_VERSION
from specdec.runs.writer import round_rows, write_rounds
from specdec.traces import Trace, load_trace, replay

log = logging.getLogger(__name__)

FIXED_BY_THE_TRACE = (
    "target",
    "drafter",
    "data",
    "prompt",
    "sampling",
    "max_tokens",
    "seed",
    "stop",
)


def main(config: Config, job: Job) -> None:
    folder = job.folder
    if config.trace is None:
        raise SpecdecError("There is no trace to replay. Give trace=DIR, from `specdec trace`.")
    if config.accept.rule != "match" or config.batch_size > 1:
        raise SpecdecError("Replay is of one sequence at a time under accept=match. Use `run`.")
    check_folder(folder, config)
    gate, costs = build.build_gate(config), build.given_costs(config)
    index = Path(config.trace, "trace.json")
    trace = _load(index.parent.absolute(), index.stat().st_mtime_ns if index.is_file() else 0)
    given = {word.lstrip("+~").partition("=")[0] for word in HydraConfig.get().overrides.task}
    if unused := sorted(name for name in given if name.partition(".")[0] in FIXED_BY_THE_TRACE):
        log.warning("The trace has fixed %s, so that has no effect here.", " and ".join(unused))
    result = replay(trace, gate, costs)
    s = result.summary()

    write_text(folder / "config.yaml", to_yaml(config))
    result.costs.save(folder / "costs.json")
    pairs = zip(trace.outputs, result.rounds, strict=True)
    rows = [row for o, rounds in pairs for row in round_rows(o.prompt_id, o.turn, rounds)]
    write_rounds(folder / "rounds.parquet", rows)
    write_json(folder / "summary.json", {"format_version": FORMAT_VERSION, **s})
    job.tracker.publish(folder)

    header = ["drafter", "gate", "costs", "speed-up", "tokens/round", "width 0", "oracle", "share"]
    table = (
        "measured"
        if s["costs"] == "measured"
        else f"{Path(config.costs or s['costs']).name} (hypothetical)"
    )
    row = [s["drafter"] + " (not a real drafter)" * s["synthetic"], s["gate"], table]
    row += [f"{s['speedup']:.2f}x", f"{s['tokens_per_round']:.2f}", f"{s['width_zero_share']:.0%}"]
    row += [f"{s['oracle_speedup']:.2f}x", f"{s['share_of_oracle']:.0%}"]
    print(f"\nReplayed, not timed:\n\n{format_table([header, row], labels=3)}\n")
    for line in [result.costs.note, *(f"Not exact: {doubt}." for doubt in s["doubts"])]:
        print(line, end="\n" if line else "")
    print(f"Records are in {folder}")


@functools.lru_cache(maxsize=1)
def _load(folder: Path, written: int) -> Trace:
    """A sweep's jobs share their trace."""
    return load_trace(folder)
