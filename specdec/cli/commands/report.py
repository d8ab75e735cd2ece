"""`specdec report`: tables and figures from records. It loads neither a model nor MLX."""

from pathlib import Path

from specdec.analysis.methods import comparable_groups
from specdec.analysis.records import load_runs, read_runs
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.report.figures import FIGURES
from specdec.report.folder import ReportFolder
from specdec.report.traffic import traffic_tables
from specdec.report.write import write_report

READS = ("runs", "baseline", "report")
SHOWN = ("speedup", "overview", "pairs", "load", "accuracy", "replays", "served")


def main(config: Config, job: Job) -> None:
    if not config.runs:
        raise SpecdecError("There is nothing to report. Give runs=DIR, the output_dir of a run.")
    served = traffic_tables(Path(config.runs))
    runs = read_runs(config.runs, False) if served else load_runs(config.runs, outputs=False)
    folder = job.folder if config.output_dir or job.in_sweep else Path(config.runs, "report")
    splits = config.report.split and len(runs.runs) > 0
    if splits and config.baseline is not None:
        raise SpecdecError("A baseline fits only one group of runs. Leave out report.split.")
    figures, made = [draw.__name__ for draw in FIGURES], {}
    with ReportFolder(folder, figures).drafting() as draft:
        for number, own in enumerate(comparable_groups(runs) if splits else [runs]):
            part, seen = f"group-{number}" if splits else "", config.report.seen
            seen = [task for task in seen if not splits or task in set(own.generations.task)]
            others = [] if number else served
            made[folder / part] = write_report(own, draft / part, config.baseline, seen, others)
    for place, (tables, drawn) in made.items():
        for table in tables:
            if table.name in SHOWN:
                print(f"\n{table.text()}")
        print(f"\nThe report is in {place}. Open index.html, or use report.md or report.tex.")
        if drawn and (left_out := [name for name in figures if name not in drawn]):
            print(f"These runs hold nothing for {', '.join(left_out)}.")
