"""A user's working folder, with tiny checkpoints under the hub names that the docs give.

A folder is taken before a hub model of the same name, so the examples run as they are printed.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import safetensors.numpy
from support.tiny import random_tokens, write_checkpoint

HERE = Path(__file__).parent
EXAMPLES, STORED = HERE / "examples", HERE / "stored"
LARGE, TARGET, SMALL = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("1.7B", "360M", "135M"))
NOISE = {LARGE: 0.03, TARGET: 0.0, SMALL: 0.06, "Qwen/Qwen3-8B": 0.0, "Qwen/Qwen3-1.7B": 0.0}
NOISE["Qwen/Qwen3-0.6B"] = NOISE[SMALL]
MODULES = {
    "pairs": EXAMPLES / "pairs.py",
    "cell": EXAMPLES / "cell.py",
    "streak": EXAMPLES / "streak.py",
    "narrow": HERE / "narrow.py",
}
COUNTERS = ["width", "drafted", "rows", "accepted"]

_ON = f"target.path={TARGET}"
_FEW = f"{_ON} data.path=few.jsonl max_tokens=16"
_TRAIN = f"train {_ON} data.path=prompts.jsonl max_tokens=24 train.answers=shared train.epochs=30"
_TRAIN += " train.batch_tokens=128"
_BLOCK = "drafter.recipe.layers=1 drafter.recipe.intermediate_size=64 drafter.recipe.taps=[1]"
_BLOCK += " train.weights=q4"

# By its folder in `stored`, the command that made each.
JOBS = {
    "mtp": f"{_TRAIN} drafter=mtp train.vocabulary=null",
    "dflash": f"{_TRAIN} drafter=dflash {_BLOCK}",
    "dflash2": f"{_TRAIN} drafter=dflash2 {_BLOCK} train.vocabulary=48",
    "cell": f"{_TRAIN} drafter=none drafter._target_=cell.CellDrafter",
    "unfinished-training": f"train {_FEW} drafter=none drafter._target_=narrow.NarrowDrafter "
    "train.epochs=6 train.batch_tokens=32 train.checkpoint_seconds=0 train.weights=f32",
    "run": f"run {_FEW} drafter=ngram +drafter@also.mtp=mtp also.mtp.path=stored/mtp",
    "unfinished-run": f"run {_FEW} drafter=ngram gate._target_=streak.StreakGate "
    "sampling.temperature=0.3 seed=3 costs=written.yaml",
    "trace": f"trace {_FEW} drafter=mtp drafter.path=stored/mtp data.limit=3",
    "replay": "replay trace=stored/trace gate=cost costs=written.yaml",
    "generate": f"generate {_ON} drafter=model drafter.weights=f32 gate=fixed prompt=abc "
    "max_tokens=16",
    "check": f"check {_FEW} drafter=synthetic costs=written.yaml",
    "quantized": f"quantize {_ON} "
    "target.weights=lut4+down_proj:trellis3+k_proj:int8+embed_tokens:q4+lm_head:q6",
}


def command(job):
    return f"specdec {JOBS[job]} output_dir=stored/{job}"


def write_models(folder):
    """A revision hashes a file's bytes, and MLX orders its tensors differently on each platform."""
    for name, noise in NOISE.items():
        file = write_checkpoint(folder / name, noise=noise) / "model.safetensors"
        file.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(file)))
    return folder


def write_inputs(folder):
    """The files that the docs ask a user to bring, or to save."""
    for name, source in MODULES.items():
        shutil.copy(source, folder / f"{name}.py")
    shutil.copy(EXAMPLES / "costs_1.yaml", folder / "written.yaml")
    texts = ["".join(chr(97 + t % 26) for t in random_tokens(3, seed)) for seed in range(40)]
    write_lines(folder / "prompts.jsonl", [{"prompt": text} for text in texts])
    few = [{"category": "maths" if i % 2 else "chat", "turns": [texts[i]]} for i in range(5)]
    few[0]["turns"].append("again")
    write_lines(folder / "few.jsonl", few)


def write_lines(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def read_json(file):
    return json.loads(Path(file).read_text())


def counters(rounds):
    return [[getattr(round, name) for name in COUNTERS] for round in rounds]


def outputs_of(run):
    """The tokens in a run's folder, with the drafter and without."""
    names = "prompt_id", "turn", "tokens", "baseline_tokens", "text", "finish_reason"
    return [[line[name] for name in names] for line in read_lines(Path(run, "generations.jsonl"))]


def rounds_of(run):
    """All that a run's or a replay's rounds hold, but for the times and the gate's notes."""
    columns = ["prompt_id", "turn", "round", *COUNTERS, "emitted", "context"]
    return pd.read_parquet(Path(run, "rounds.parquet"))[columns].to_numpy().tolist()
