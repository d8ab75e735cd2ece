"""Prints a run's figures for each category of prompts, with those of its `also` drafters."""

import argparse
import json
from pathlib import Path

import pyarrow.parquet as pq

from specdec.analysis.metrics import summarise
from specdec.analysis.tables import format_table


def rows_of(folder: Path) -> list[list[str]]:
    drafter = json.loads((folder / "manifest.json").read_bytes())["drafter"]
    lines = (folder / "generations.jsonl").read_bytes().splitlines()
    generations = [json.loads(line) for line in lines]
    rounds = pq.read_table(folder / "rounds.parquet").to_pylist()
    rows = []
    for category in sorted({g["category"] for g in generations}):
        own = [g for g in generations if g["category"] == category]
        ids = {g["prompt_id"] for g in own}
        s = summarise(own, [r for r in rounds if r["prompt_id"] in ids])
        speedup = "{:.2f}x ({:.2f} to {:.2f})".format(s["speedup"], *s["speedup_ci"])
        counts = [len(own), round(s["identical"] * len(own)), s["cut_off"], s["looped"]]
        rows.append([drafter, category, speedup, f"{s['tokens_per_round']:.2f}", *map(str, counts)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the output_dir of `specdec run`")
    run = parser.parse_args().run
    header = ["drafter", "category", "speed-up", "tokens/round", "outputs", "identical"]
    folders = [run, *sorted(file.parent for file in run.glob("*/summary.json"))]
    rows = [row for f in folders if not f.name.startswith("earlier-") for row in rows_of(f)]
    print(format_table([[*header, "cut off", "looped"], *rows], labels=2))


if __name__ == "__main__":
    main()
