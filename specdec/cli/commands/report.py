"""`specdec report`: tables and figures from records. It loads neither a model nor MLX."""

from dataclasses import asdict

from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.options.schema import Config
from specdec.report.write import FIGURE_NAMES, write_report

SHOWN = ("speedup", "overview", "pairs", "load", "accuracy", "replays", "served")


def main(config: Config, job: Job) -> None:
    if not config.runs:
        raise SpecdecError("There is nothing to report. Give runs=DIR, the output_dir of a run.")
    folder = job.folder if config.output_dir or job.in_sweep else None
    reports = write_report(config.runs, folder, baseline=config.baseline, **asdict(config.report))
    for place, tables, drawn in reports:
        for table in tables:
            if table.name in SHOWN:
                print(f"\n{table.text()}")
        print(f"\nThe report is in {place}. Open index.html, or use report.md or report.tex.")
        if drawn and (left_out := [name for name in FIGURE_NAMES if name not in drawn]):
            print(f"These runs hold nothing for {', '.join(left_out)}.")
