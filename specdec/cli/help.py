"""The text of --help. It loads neither Hydra nor MLX, so that it comes at once."""

from typing import NamedTuple

from specdec.options.option import MISSING, Option
from specdec.options.schema import OPTIONS


class Command(NamedTuple):
    summary: str
    examples: tuple[str, ...]


COMMANDS = {
    "generate": Command(
        "answer one prompt, and stream the text",
        ('prompt="Why is the sky blue?"',),
    ),
    "run": Command(
        "decode prompts with and without a drafter, and record the comparison",
        (
            "experiment=drafters",
            "--compare gate=cost,bandit data.limit=8    # arms of one run, with paired intervals",
            "-m gate=fixed gate.width=1,2,4 output_dir=widths    # a sweep, which resumes",
        ),
    ),
    "recommend": Command(
        "find the fastest set-up for a model on this machine",
        ("target=smollm2-360m data.path=prompts.jsonl",),
    ),
    "serve": Command(
        "run an OpenAI-compatible server",
        ("experiment=headline port=8000 output_dir=served",),
    ),
    "report": Command(
        "turn records into tables, figures and one web page",
        ("runs=widths",),
    ),
    "train": Command(
        "distil a drafter from the target's answers to your prompts",
        ("target=smollm2-135m drafter=mtp data.path=prompts.jsonl output_dir=my-mtp",),
    ),
    "tune": Command(
        "measure what verifying and drafting cost on this machine",
        ("target=smollm2-360m drafter=mtp",),
    ),
    "trace": Command(
        "record what a drafter would propose at every position",
        ("target=smollm2-360m drafter=mtp output_dir=my-trace",),
    ),
    "replay": Command(
        "run a gate over a trace on any cost table, with no model",
        ("trace=my-trace gate=bandit costs=m1-max",),
    ),
    "quantize": Command(
        "save the target in another weight format",
        ("target=smollm2-360m target.weights=q4-calibrated output_dir=my-q4",),
    ),
    "export": Command(
        "write a drafter for vLLM, or a target for ncnn or Core ML",
        ("target=smollm2-360m drafter=dflash2 output_dir=exported",),
    ),
    "check": Command(
        "confirm that this machine decodes losslessly, and time it beside mlx-lm",
        ("target=smollm2-360m",),
    ),
}
FLAGS = {
    "-m": "sweep over comma-separated values",
    "--cfg job": "print every option with its value",
}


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
    summary, examples = COMMANDS[name]
    lines = {
        f"{option}={_shown_value(found, name)}": found.help
        for option, found in OPTIONS.items()
        if found.help and name in found.commands
    }
    options = "\n".join(f"  {usage:<32} {text}" for usage, text in (lines | FLAGS).items())
    shown = "\n".join(f"  specdec {name} {example}" for example in examples)
    return f"""\
usage: specdec {name} [config.yaml] [name=value ...]

{summary[0].upper()}{summary[1:]}.

options, with their defaults:
{options}

examples:
{shown}"""


def _shown_value(found: Option, command: str) -> str:
    """The default, or a word for what to give."""
    default = found.defaults.get(command, found.default)
    if found.is_group:
        return "NAME"
    if default in (None, [], MISSING):
        return {"path": "PATH", "text": "TEXT", "verbatim": "TEXT"}.get(found.kind, "VALUE")
    return str(default).lower()
