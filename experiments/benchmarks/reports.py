"""The time and the memory of `specdec report`, over copies of a committed run. Linux only."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import pandas as pd
import yaml

from specdec.store.files import read_lines, write_json, write_text

SOURCE = Path(__file__).parents[1] / "records/trained"


def write_runs(folder: Path, runs: int, rounds_each: int) -> int:
    """Each run is a method of its own, which is the most work. Returns the rounds in all."""
    rounds, first = pd.read_parquet(SOURCE / "rounds.parquet"), folder / "first"
    copies = range(-(-rounds_each // len(rounds)))
    lines = [
        line | {"prompt_id": f"{line['prompt_id']}-{copy}"}
        for copy in copies
        for line in read_lines(SOURCE / "generations.jsonl")
    ]
    shutil.copytree(SOURCE, first, ignore=shutil.ignore_patterns("dflash2"))
    rounds = pd.concat(rounds.assign(prompt_id=rounds.prompt_id + f"-{copy}") for copy in copies)
    rounds.to_parquet(first / "rounds.parquet", index=False)
    write_text(first / "generations.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    write_json(first / "summary.json", {"format_version": 1, "outputs": len(lines)})
    config = yaml.safe_load((first / "config.yaml").read_bytes())
    for number in range(1, runs):
        shutil.copytree(first, folder / str(number), copy_function=os.link)
        config["gate"]["width"] += 1
        write_text(folder / str(number) / "config.yaml", yaml.safe_dump(config))
    return runs * len(rounds)


def measure(*words: str) -> str:
    started = perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "specdec", *words], stdout=subprocess.DEVNULL
    ) as job:
        _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    return f"{perf_counter() - started:.2f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rounds", type=int, nargs="+", default=[10_000, 100_000], help="a run")
    args = parser.parse_args()
    print("--help:", measure("--help").partition(",")[0])
    for rounds_each in args.rounds:
        with tempfile.TemporaryDirectory() as folder:
            total = write_runs(Path(folder), args.runs, rounds_each)
            print(f"{args.runs} runs, {total:,} rounds:", measure("report", f"runs={folder}"))


if __name__ == "__main__":
    main()
