"""The entry point: gives the help, or picks the command."""

import importlib.metadata
import sys

COMMANDS = (
    "generate",
    "run",
    "tune",
    "train",
    "trace",
    "replay",
    "report",
    "quantize",
    "export",
    "check",
)
HELP = """\
usage: specdec COMMAND [-m] [config.yaml] [name=value ...]

Lossless speculative decoding on MLX.

commands:
  generate   answer prompt="..." and stream the text
  run        decode prompts with and without the drafter, and record the comparison
  tune       measure what verifying and drafting cost on this machine
  train      distil a drafter from the target's answers to the prompts in data.path
  trace      record what the drafter would propose at every position of the output
  replay     run a gate over trace=DIR on any costs=TABLE, with no model
  report     turn the runs in runs=DIR into tables and figures
  quantize   save the target in the format of target.weights
  export     write the drafter for vLLM, or with export.format=ncnn the target as a graph
  check      confirm that this machine decodes losslessly, and time it beside mlx-lm

options:
  target=NAME           smollm2-1.7b (default), smollm2-360m, smollm2-135m, qwen3-1.7b, gpt2, ...
  target.path=PATH      any hub name or folder
  target.weights=NAME   stored, f32, bf16, q8, q6, q4, q4-calibrated, int8, lut4, trellis3, ...
  target.kv_bits=8|4    quantise the cache
  target.adapter=DIR    a LoRA adapter from mlx-lm
  drafter=NAME          model (default), ngram, mtp, dflash, dflash2, eagle3, suffix, none, ...
  drafter.path=PATH     its weights: a hub name or a folder
  gate=NAME             cost (default), fixed with gate.width=K, bandit, reference, ...
  accept=NAME           match (default), ratio, block, or the lossy typical
  grammar.regex=TEXT    hold the output to a pattern, or to grammar.json_schema=FILE
  data=NAME             spec-bench, mt-bench, gsm8k, humaneval, mbpp; or any hub data.name=
  data.path=FILE        JSON Lines, JSON, YAML, CSV, TSV, Parquet or text; data.limit=N samples it
  logger=wandb          also log to Weights & Biases
  max_tokens=N  seed=N  sampling.temperature=T  batch_size=N  output_dir=DIR  experiment=NAME

  -m                    sweep over comma-separated values; the same command resumes it
  --cfg job             print every option with its value
  --version             print the version

examples:
  specdec generate prompt="Why is the sky blue?"
  specdec run experiment=drafters
  specdec train target=smollm2-135m drafter=mtp data.path=prompts.jsonl output_dir=my-mtp
  specdec run -m gate=fixed gate.width=1,2,4 data.limit=5 output_dir=widths
  specdec report runs=widths
"""


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or "-h" in words or "--help" in words:
        print(HELP, end="")
        return 0
    if words == ["--version"]:
        print(importlib.metadata.version("specdec"))
        return 0
    from specdec.cli import launch  # and with it Hydra, which the help need not wait for

    if words[0] not in COMMANDS:
        return launch.fail(f"Unknown command {words[0]!r}. Choose: {', '.join(COMMANDS)}.")
    return launch.run_command(words[0], words[1:])
