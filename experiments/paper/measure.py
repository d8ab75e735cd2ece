"""Runs the experiments, and copies their records into experiments/records.

It works in outputs/experiments, and goes on from what it finds there. Run nothing else meanwhile.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import yaml

import specdec
from specdec.files import read_lines, write_text

EXPERIMENTS = Path(__file__).parents[1]
WORK, RECORDS = Path("outputs/experiments"), EXPERIMENTS / "records"
HELD_OUT = f"data.path={WORK}/prompts/test.jsonl"
SPEC_BENCH = "data.path={data}/spec_bench/question.jsonl"
RUNS = {
    "trained": ["experiment=trained", HELD_OUT, "data.limit=42"],
    "trained-width-4": [
        *("experiment=trained", HELD_OUT, "data.limit=42", "gate=fixed", "gate.width=4")
    ],
    "drafters": ["experiment=paper-drafters", SPEC_BENCH],
    "depth": ["-m", "experiment=paper-depth"],
    "rules": ["-m", "experiment=paper-rules"],
}
TRACED = ("mtp", "dflash2", "ngram")
TABLES = "costs=null,m1-max,1-or-64"
GATES = (
    ["gate=fixed", "gate.width=range(0,9)"],
    ["gate=reference,heuristic,threshold"],
    ["gate=cost", "gate.nodes=0,31"],
)


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "specdec", *words], check=True)


def publish(source: Path, target: Path) -> None:
    """Leaves out the text, which may quote a public prompt, and the folders in a path."""
    shutil.rmtree(target, ignore_errors=True)
    for folder in map(Path, specdec.load_runs(source, outputs=False).runs.folder):
        place = target / folder.relative_to(source)
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        config["data"]["path"] = config["data"]["path"] and Path(config["data"]["path"]).name
        write_text(place / "config.yaml", yaml.safe_dump(config, sort_keys=False))
        lines = (line | {"text": ""} for line in read_lines(folder / "generations.jsonl"))
        compact = (json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        write_text(place / "generations.jsonl", "".join(compact))
        rounds = pq.read_table(folder / "rounds.parquet")
        pq.write_table(rounds, place / "rounds.parquet", compression="zstd")
        for name in ("manifest.json", "costs.json", "summary.json"):
            shutil.copy(folder / name, place)


def measure_gates() -> None:
    """Keeps a line for each replay, and one of the traces for the notebook."""
    traces = [WORK / "traces" / drafter for drafter in TRACED]
    for trace in traces:
        if not (trace / "trace.json").exists():
            options = HELD_OUT, f"drafter={trace.name}", f"output_dir={trace}"
            command("trace", "experiment=paper-gates", *options)
    for number, gates in enumerate(GATES):
        sweep = f"trace={','.join(map(str, traces))}", TABLES, *gates
        command("replay", "-m", *sweep, f"output_dir={WORK}/gates/{number}")
    replays = specdec.load_runs(WORK / "gates").replays
    replays["config.trace"] = [Path(path).name for path in replays["config.trace"]]
    kept = replays.filter(regex=r"^(?!run$|folder$|config\.)|^config\.(gate\.|trace$|costs$)")
    write_text(RECORDS / "gates/replays.csv", kept.to_csv(index=False))

    small = specdec.load_trace(traces[0])
    small.outputs = small.outputs[::3]
    small.save(RECORDS / "gates/mtp-trace")


def main() -> None:
    names = [*RUNS, "gates"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of public data, as in drafters/prompts.py")
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(names)}")
    args = parser.parse_args()
    if unknown := set(args.only) - set(names):
        parser.error(f"there is no experiment {min(unknown)}")
    script = [sys.executable, str(EXPERIMENTS / "drafters/prompts.py"), "--test-only"]
    subprocess.run([*script, args.data, str(WORK / "prompts")], check=True)
    for name in args.only or names:
        if name == "gates":
            measure_gates()
        else:
            words = [word.format(data=args.data) for word in RUNS[name]]
            command("run", *words, "skip_finished=true", f"output_dir={WORK / name}")
            publish(WORK / name, RECORDS / name)


if __name__ == "__main__":
    main()
