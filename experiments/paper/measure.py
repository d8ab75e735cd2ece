"""Runs the experiments, and copies their records into experiments/records.

It works in outputs/experiments, and goes on from what it finds there. Run nothing else meanwhile.
"""

import argparse
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq
import yaml

import specdec
from experiments.benchmarks.common import run_module
from experiments.paper import contest, formats, training
from experiments.paper.prompts import write_context_prompts
from specdec import read_prompts
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.store.files import read_lines, write_json, write_text

EXPERIMENTS = Path(__file__).parents[1]
WORK, RECORDS = Path("outputs/experiments"), EXPERIMENTS / "records"
HELD_OUT = f"data.path={WORK}/prompts/test.jsonl"
SPEC_BENCH = "data.path={data}/spec_bench/question.jsonl"
Q4 = "target.weights=q4"
TUNING = f"data.path={WORK}/prompts/tuning.jsonl", "data.limit=15", "max_tokens=96"
CONTEXTS = f"data.path={WORK}/prompts/context.jsonl"
SAMPLE = SPEC_BENCH, "data.limit=120", "data.seed=1"  # the first seed that gives each task 20
HEADLINE = "experiment=headline", "data=spec-bench", *SAMPLE
DEPTH_CONFIG = EXPERIMENTS.parent / "configs/experiment/paper-depth.yaml"
DEPTHS = yaml.safe_load(DEPTH_CONFIG.read_bytes())["hydra"]["sweeper"]["params"]
RUNS = {
    "headline": [*HEADLINE],
    "spec-bench": ["experiment=paper-spec-bench", SPEC_BENCH],
    "drafters": ["experiment=drafters", "data=spec-bench", *SAMPLE, "max_tokens=128"],
    "contest": ["experiment=paper-contest", *SAMPLE],
    # As arms of one run, its points share their plain decoding and the machine's drift.
    "depth": ["--compare", "experiment=paper-depth", *(f"{k}={v}" for k, v in DEPTHS.items())],
    "context": ["experiment=paper-context", CONTEXTS],
    # The appendix.
    "headline-avx2": [*HEADLINE, "target.kernels=avx2"],
    "headline-maths-code": [
        *("experiment=headline", HELD_OUT, "data.categories=[maths,code]", "data.limit=12")
    ],
    "trained": ["experiment=trained", HELD_OUT, "data.limit=42"],
    "choices": ["experiment=paper-choices", *TUNING, "explain=0"],
    "load": [
        *("--compare", "target=smollm2-360m", "drafter=mtp", "load.rate=0.1,0.3,1,3,10", HELD_OUT),
        *("data.limit=24", "max_tokens=64", "batch_size=32", "explain=0"),
    ],
    "weights": ["-m", "experiment=paper-weights", HELD_OUT],
    # The paper shows none of these, but benchmarks/roofline.py reads their cost tables.
    "headline-long": [
        *("experiment=headline", HELD_OUT, "data.categories=chat", "data.limit=4"),
        *("max_tokens=1024", "data.template={{prompt}} Answer in at least 1000 words."),
    ],
    "trees": [
        *("-m", "gate=fixed", "gate.width=4", "gate.nodes=0,24", HELD_OUT, "data.limit=6"),
        *("drafter=model", "max_tokens=64", Q4),
    ],
    "cache": [
        *("-m", "experiment=paper-cache", CONTEXTS, "data.categories=length-4000", "data.limit=1")
    ],
}
TRACED = ("mtp", "dflash2", "ngram")
TABLES = "costs=null,m1-max,1-or-64"
GATES = (
    ["gate=fixed", "gate.width=range(0,9)"],
    ["gate=reference,heuristic,threshold"],
    ["gate=cost", "gate.nodes=0,31"],
)


def publish(source: Path, target: Path) -> None:
    """Leaves out the text, which may quote a public prompt, and the folders in a path."""
    shutil.rmtree(target, ignore_errors=True)
    for folder in map(Path, specdec.load_runs(source, outputs=False).runs.folder):
        place = target / folder.relative_to(source)
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        config["data"]["path"] = config["data"]["path"] and Path(config["data"]["path"]).name
        write_text(place / "config.yaml", yaml.safe_dump(config, sort_keys=False))
        lines = (
            line | {"text": "", "pieces": []} for line in read_lines(folder / "generations.jsonl")
        )
        compact = (json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        write_text(place / "generations.jsonl", "".join(compact))
        rounds = pq.read_table(folder / "rounds.parquet")
        pq.write_table(rounds, place / "rounds.parquet", compression="zstd")
        for name in ("manifest.json", "costs.json", "summary.json", "rejections.parquet"):
            if (folder / name).exists():
                shutil.copy(folder / name, place)


def trace(name: str, *options: str) -> Path:
    if not (WORK / "traces" / name / "trace.json").exists():
        run_module("specdec", "trace", *options, f"output_dir={WORK}/traces/{name}")
    return WORK / "traces" / name


def replay(name: str, traces: list[Path], sweeps: Sequence[Sequence[str]]) -> None:
    """Keeps a line for each replay."""
    for number, sweep in enumerate(sweeps):
        given = f"trace={','.join(map(str, traces))}"
        run_module("specdec", "replay", "-m", given, *sweep, f"output_dir={WORK}/{name}/{number}")
    replays = specdec.load_runs(WORK / name).replays
    replays["config.trace"] = [Path(path).name for path in replays["config.trace"]]
    kept = replays.filter(regex=r"^(?!run$|folder$|config\.)|^config\.(gate\.|trace$|costs$)")
    write_text(RECORDS / name / "replays.csv", kept.to_csv(index=False))


def measure_gates() -> None:
    traces = [trace(d, "experiment=paper-gates", HELD_OUT, f"drafter={d}") for d in TRACED]
    replay("gates", traces, [[TABLES, *gates] for gates in GATES])
    small = specdec.load_trace(traces[0])  # for the notebook
    small.outputs = small.outputs[::3]
    small.save(RECORDS / "gates/mtp-trace")


REPLAYS = {"gates": measure_gates}


def measure_formats() -> None:
    """Beside the sweep over formats: their quality, and their costs taken in turns."""
    if not (file := WORK / "weights/passes.json").exists():
        prompts = read_prompts(WORK / "prompts/test.jsonl", limit=6)
        names = list(specdec.load_runs(file.parent).runs.weights)
        found = formats.measure_weights(names, [c.turns[0] for c in prompts])
        write_json(file, {"format_version": 1, "formats": found})
    shutil.copy(file, RECORDS / "weights")


def main() -> None:
    names = [*RUNS, *REPLAYS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of public data, as in drafters/prompts.py")
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(names)}")
    args = parser.parse_args()
    if unknown := set(args.only) - set(names):
        parser.error(f"there is no experiment {min(unknown)}")
    run_module("experiments.drafters.prompts", args.data, WORK / "prompts")
    questions = Path(args.data, "spec_bench/question.jsonl")
    tokenizer = find_checkpoint(formats.MODEL).open_tokenizer()
    write_context_prompts(questions, tokenizer, WORK / "prompts/context.jsonl")
    for name in args.only or names:
        if name == "contest":
            contest.prepare(args.data, tokenizer, training.folder_of(RECORDS / name))
        if name in REPLAYS:
            REPLAYS[name]()
        else:
            words = [word.format(data=args.data) for word in RUNS[name]]
            run_module("specdec", "run", *words, "skip_finished=true", f"output_dir={WORK / name}")
            publish(WORK / name, RECORDS / name)
        if name == "weights":
            measure_formats()


if __name__ == "__main__":
    main()
