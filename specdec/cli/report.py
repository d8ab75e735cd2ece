"""`specdec report`: tables and figures from records. It loads neither a model nor MLX."""

from pathlib import Path

from specdec.analysis.figures import FIGURES
from specdec.analysis.methods import comparable_groups
from specdec.analysis.records import load_runs
from specdec.analysis.report import write_report
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.errors import SpecdecError

READS = ("runs", "baseline", "report")
SHOWN = ("speedup", "overview", "replays")


def main(config: Config, job: Job) -> None:
    if not config.runs:
        raise SpecdecError("There is nothing to report. Give runs=DIR, the output_dir of a run.")
    runs = load_runs(config.runs, outputs=False)
    folder = job.folder if config.output_dir or job.in_sweep else Path(config.runs, "report")
    splits = config.report.split and len(runs.runs) > 0
    if splits and config.baseline is not None:
        raise SpecdecError("A baseline fits only one group of runs. Leave out report.split.")
    for number, own in enumerate(comparable_groups(runs) if splits else [runs]):
        place, seen = folder / f"group-{number}" if splits else folder, config.report.seen
        seen = [task for task in seen if not splits or task in set(own.generations.task)]
        tables, drawn = write_report(own, place, config.baseline, seen)
        for table in tables:
            if table.name in SHOWN:
                print(f"\n{table.text()}")
        print(f"\nThe report is in {place}. Start from report.md or report.tex.")
        if left_out := [draw.__name__ for draw in FIGURES if draw.__name__ not in drawn]:
            print(f"These runs hold nothing for {', '.join(left_out)}.")
            for name in left_out:  # an earlier report's would no longer fit the tables
                for kind in ("pdf", "png"):
                    (place / f"{name}.{kind}").unlink(missing_ok=True)
