"""The text of --help. It imports nothing, so that it comes at once."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    options: str  # names in OPTIONS
    examples: tuple[str, ...]


# Each option's first word is its name.
OPTIONS = {
    line.partition("=")[0]: line
    for line in """\
target=NAME             smollm2-1.7b (default), smollm2-360m, smollm2-135m, qwen3-1.7b, gpt2, ...
target.path=PATH        any hub name or folder
target.weights=NAME     stored, f32, bf16, q8, q6, q4, q4-calibrated, int8, lut4, trellis3, ...
target.kv_bits=8|4      quantise the cache
target.adapter=DIR      a LoRA adapter from mlx-lm
drafter=NAME            model (default), ngram, mtp, dflash, dflash2, eagle3, suffix, mix, none, ...
drafter.path=PATH       its weights: a hub name or a folder
gate=NAME               cost (default), fixed, bandit, reference, threshold, heuristic
gate.width=K            the most tokens in a draft
accept=NAME             match (default), ratio, block, or the lossy typical
costs=TABLE             a cost table's file, or one that ships, such as m1-max
prompt=TEXT             any text, taken as typed
image=FILE              an image for the prompt
data=NAME               spec-bench, mt-bench, gsm8k, humaneval, mbpp; or any hub data.name=
data.path=FILE          prompts as JSON Lines, JSON, YAML, CSV, TSV, Parquet or text
data.limit=N            take a sample of them
max_tokens=N            new tokens for each answer
sampling.temperature=T  0 (default) is greedy; also sampling.top_k, .top_p and .min_p
seed=N                  keys the draws
grammar.regex=TEXT      hold the output to a pattern, or to grammar.json_schema=FILE
batch_size=N            sequences that are decoded together
load.rate=R             let the prompts arrive at random, R a second, and report the waits
explain=N               outputs whose rejections are looked into (32)
logger=wandb            also log to Weights & Biases
host=ADDRESS            127.0.0.1 (default); any other needs a key in SPECDEC_API_KEY
port=N                  8000 (default); 0 takes a free one
serve.keep_text=true    store prompts and answers in the records too
serve.queue=N           requests that may wait beyond the batch (256)
recommend.seconds=S     the time to take (300)
train.init=PATH         a drafter to fine-tune
train.loss=NAME         kl (default), ce or lk
train.epochs=N          passes over the answers (2)
train.learning_rate=R   0.005 by default
trace=DIR               the output_dir of `specdec trace`
runs=DIR                the output_dir of a run, a sweep or a server
baseline=RUN            the run to compare the others with, in place of plain decoding
report.split=true       a report for each group of comparable runs
quantize.rotate=true    save it in a rotated basis
export.format=NAME      speculators (default) for a drafter, or ncnn for a target
experiment=NAME         a named set of options, such as headline
output_dir=DIR          where to write""".splitlines()
}
TARGET = "target target.path target.weights"
SPECULATION = "drafter drafter.path gate gate.width accept"
DATA = "data data.path data.limit"
DECODING = "max_tokens sampling.temperature seed"

COMMANDS = {
    "generate": Command(
        "answer one prompt, and stream the text",
        f"prompt image {TARGET} target.kv_bits target.adapter {SPECULATION} {DECODING} "
        "grammar.regex",
        ('prompt="Why is the sky blue?"',),
    ),
    "run": Command(
        "decode prompts with and without a drafter, and record the comparison",
        f"{TARGET} {SPECULATION} {DATA} {DECODING} batch_size load.rate explain costs logger",
        (
            "experiment=drafters",
            "--compare gate=cost,bandit data.limit=8    # arms of one run, with paired intervals",
            "-m gate=fixed gate.width=1,2,4 output_dir=widths    # a sweep, which resumes",
        ),
    ),
    "recommend": Command(
        "find the fastest set-up for a model on this machine",
        f"{TARGET} recommend.seconds {DATA} {DECODING} drafter drafter.path",
        ("target=smollm2-360m data.path=prompts.jsonl",),
    ),
    "serve": Command(
        "run an OpenAI-compatible server",
        f"host port {TARGET} {SPECULATION} batch_size max_tokens serve.queue serve.keep_text",
        ("experiment=headline port=8000 output_dir=served",),
    ),
    "report": Command(
        "turn records into tables, figures and one web page",
        "runs baseline report.split",
        ("runs=widths",),
    ),
    "train": Command(
        "distil a drafter from the target's answers to your prompts",
        f"{TARGET} drafter {DATA} max_tokens train.init train.loss train.epochs "
        "train.learning_rate logger",
        ("target=smollm2-135m drafter=mtp data.path=prompts.jsonl output_dir=my-mtp",),
    ),
    "tune": Command(
        "measure what verifying and drafting cost on this machine",
        f"{TARGET} drafter drafter.path",
        ("target=smollm2-360m drafter=mtp",),
    ),
    "trace": Command(
        "record what a drafter would propose at every position",
        f"{TARGET} drafter drafter.path gate.width {DATA} {DECODING}",
        ("target=smollm2-360m drafter=mtp output_dir=my-trace",),
    ),
    "replay": Command(
        "run a gate over a trace on any cost table, with no model",
        "trace gate gate.width costs batch_size",
        ("trace=my-trace gate=bandit costs=m1-max",),
    ),
    "quantize": Command(
        "save the target in another weight format",
        f"{TARGET} quantize.rotate",
        ("target=smollm2-360m target.weights=q4-calibrated output_dir=my-q4",),
    ),
    "export": Command(
        "write a drafter for vLLM, or a target for ncnn",
        f"export.format {TARGET} drafter drafter.path",
        ("target=smollm2-360m drafter=dflash2 output_dir=exported",),
    ),
    "check": Command(
        "confirm that this machine decodes losslessly, and time it beside mlx-lm",
        f"{TARGET} drafter drafter.path",
        ("target=smollm2-360m",),
    ),
}
EVERY_COMMAND = "experiment output_dir"
FLAGS = """\
  -m                      sweep over comma-separated values
  --cfg job               print every option with its value"""


def overview() -> str:
    commands = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return f"""\
usage: specdec COMMAND [-m] [config.yaml] [name=value ...]

Lossless speculative decoding on MLX.

commands:
{commands}

`specdec COMMAND --help` lists a command's options, and `specdec --version` prints the version.

examples:
  specdec generate prompt="Why is the sky blue?"
  specdec recommend target=smollm2-360m
  specdec run experiment=drafters"""


def command_help(name: str) -> str:
    summary, names, examples = COMMANDS[name]
    options = "\n".join(f"  {OPTIONS[own]}" for own in f"{names} {EVERY_COMMAND}".split())
    shown = "\n".join(f"  specdec {name} {example}" for example in examples)
    return f"""\
usage: specdec {name} [config.yaml] [name=value ...]

{summary[0].upper()}{summary[1:]}.

options:
{options}
{FLAGS}

examples:
{shown}"""
