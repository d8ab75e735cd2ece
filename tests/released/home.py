"""A user's working folder, with tiny checkpoints under the hub names that the docs give.

A folder is taken before a hub model of the same name, so the examples run as they are printed.
"""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import safetensors.numpy
from released.releases import HERE, LARGE, SMALL, TARGET, V0_1, V0_2
from support.tiny import random_tokens, write_checkpoint

NOISE = {LARGE: 0.03, TARGET: 0.0, SMALL: 0.06, "Qwen/Qwen3-8B": 0.0, "Qwen/Qwen3-1.7B": 0.0}
NOISE["Qwen/Qwen3-0.6B"] = NOISE[SMALL]
MODULES = {
    "narrow": HERE / "narrow.py",
    **{name: V0_1.examples / f"{name}.py" for name in ("pairs", "cell", "streak")},
    **{name: V0_2.examples / f"{name}.py" for name in ("top", "echo", "recycle", "focal")},
}
COUNTERS = ["width", "drafted", "rows", "accepted"]


def write_models(folder):
    """A revision hashes a file's bytes, and MLX orders its tensors differently on each platform."""
    for name, noise in NOISE.items():
        write_checkpoint(folder / name, noise=noise)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    write_checkpoint(folder / "narrow-model", num_attention_heads=2, num_key_value_heads=1, **sizes)
    for name in [*NOISE, "narrow-model"]:
        file = folder / name / "model.safetensors"
        file.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(file)))
    return folder


def write_inputs(folder):
    """The files that the docs ask a user to bring, or to save."""
    for name, source in MODULES.items():
        shutil.copy(source, folder / f"{name}.py")
    shutil.copy(V0_1.examples / "costs_1.yaml", folder / "written.yaml")
    texts = ["".join(chr(97 + t % 26) for t in random_tokens(3, seed)) for seed in range(40)]
    write_lines(folder / "prompts.jsonl", [{"prompt": text} for text in texts])
    few = [{"category": "maths" if i % 2 else "chat", "turns": [texts[i]]} for i in range(5)]
    few[0]["turns"].append("again")
    write_lines(folder / "few.jsonl", few)


@contextmanager
def serving(line):
    """Runs a `specdec serve` command line in a process, and gives the address that it prints."""
    command = [sys.executable, "-m", *shlex.split(line)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def write_lines(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def read_json(file):
    return json.loads(Path(file).read_text())


def edit(file, **changes):
    Path(file).write_text(json.dumps(read_json(file) | changes))


def files_in(folder):
    return {
        file: (file.stat().st_mtime_ns, file.read_bytes())
        for file in Path(folder).rglob("*")
        if file.is_file() and not file.name.startswith(".")
    }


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
