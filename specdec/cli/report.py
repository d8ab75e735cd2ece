"""`specdec report`: tables and figures from records. It loads neither a model nor MLX."""

from pathlib import Path

from specdec.analysis.figures import FIGURES
from specdec.analysis.methods import comparable_groups
from specdec.analysis.records import load_runs
from specdec.analysis.report import write_report
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.cli.report_folder import ReportFolder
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
    figures, made = [draw.__name__ for draw in FIGURES], {}
    with ReportFolder(folder, figures).drafting() as draft:
        for number, own in enumerate(comparable_groups(runs) if splits else [runs]):
            part, seen = f"group-{number}" if splits else "", config.report.seen
            seen = [task for task in seen if not splits or task in set(own.generations.task)]
            made[folder / part] = write_report(own, draft / part, config.baseline, seen)
    for place, (tables, drawn) in made.items():
        for table in tables:
            if table.name in SHOWN:
                print(f"\n{table.text()}")
        print(f"\nThe report is in {place}. Start from report.md or report.tex.")
        if left_out := [name for name in figures if name not in drawn]:
            print(f"These runs hold nothing for {', '.join(left_out)}.")
