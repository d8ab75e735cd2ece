"""The entry point: picks the command, runs it under Hydra, and reports errors in one line."""

import importlib
import importlib.metadata
import logging
import os
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specdec.cli.arguments import HYDRA_SETTINGS, Arguments, explain, split_arguments
from specdec.cli.config import read_config
from specdec.errors import SpecdecError, first_line

COMMANDS = ("generate", "run", "tune", "train", "trace", "replay", "check")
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
  check      confirm that this machine decodes losslessly, and time it beside mlx-lm

options:
  target=NAME           smollm2-1.7b (default), smollm2-360m, smollm2-135m, qwen3-1.7b, gpt2, ...
  target.path=PATH      any hub name or folder
  target.weights=NAME   stored, f32, bf16, q8, q8a8, q4
  target.adapter=DIR    a LoRA adapter from mlx-lm
  drafter=NAME          model (default), ngram, mtp, dflash, dflash2, dspark, eagle3, none, ...
  drafter.path=PATH     its weights: a hub name or a folder
  gate=NAME             cost (default), fixed with gate.width=K, reference, heuristic, threshold
  accept=NAME           match (default), ratio, block, or the lossy typical
  data.path=FILE        JSON Lines or JSON with a "prompt" field; data.limit=N samples it
  max_tokens=N  seed=N  sampling.temperature=T  batch_size=N  output_dir=DIR  experiment=NAME

  -m                    sweep over comma-separated values
  --cfg job             print every option with its value

examples:
  specdec generate prompt="Why is the sky blue?"
  specdec run experiment=drafters
  specdec train target=smollm2-135m drafter=mtp data.path=prompts.jsonl output_dir=my-mtp
  specdec run -m gate=fixed gate.width=1,2,4 data.limit=5
"""


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or "-h" in words or "--help" in words:
        print(HELP, end="")
        return 0
    if words == ["--version"]:
        print(importlib.metadata.version("specdec"))
        return 0
    if words[0] not in COMMANDS:
        return _fail(f"Unknown command {words[0]!r}. Choose: {', '.join(COMMANDS)}.")
    _set_up_logging()
    try:
        return _status_of(lambda: _run_under_hydra(words[0], split_arguments(words[1:])))
    except KeyboardInterrupt:
        return _fail("Interrupted.", status=130)


def _status_of(action: Callable[[], int]) -> int:
    """Runs `action`. Bad input becomes one line and an exit status; a bug keeps its traceback."""
    try:
        return action()
    except SpecdecError as error:
        return _fail(str(error))
    except (HydraException, OmegaConfBaseException) as error:
        return _fail(explain(error))
    except yaml.YAMLError as error:
        return _fail(f"Fix the config's YAML: {first_line(error)}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{first_line(error)}. Check the path, its permissions and the free space.")


def _run_under_hydra(command: str, arguments: Arguments) -> int:
    default_folder = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    OmegaConf.register_new_resolver("output_folder", lambda d: d or default_folder, replace=True)

    def job(composed: DictConfig) -> int:
        config = read_config(composed)
        if arguments.prompt is not None:
            config.prompt = arguments.prompt
        folder = Path(config.output_dir or default_folder)
        if arguments.sweeps:
            hydra_config = HydraConfig.get()
            folder = Path(hydra_config.runtime.output_dir)
            own = [o for o in hydra_config.overrides.task if o not in arguments.overrides]
            print(f"\nJob {hydra_config.job.num}: {' '.join(own)}", flush=True)
        # Imported late, so that bad options are refused before MLX has to load.
        importlib.import_module(f"specdec.cli.{command}").main(config, folder)
        return 0

    def guarded_job(composed: DictConfig) -> None:
        statuses.append(_status_of(lambda: job(composed)))  # a sweep goes on to its next job

    statuses = [0]
    argv = sys.argv
    sys.argv = [f"specdec {command}", *arguments.flags, *HYDRA_SETTINGS, *arguments.overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, not print them
    try:
        hydra.main("pkg://specdec.configs", "config", version_base="1.3")(guarded_job)()
    finally:
        sys.argv = argv
    return max(statuses)


def _set_up_logging() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log = logging.getLogger("specdec")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


def _fail(message: str, status: int = 1) -> int:
    print(f"specdec: {' '.join(message.splitlines())}", file=sys.stderr)
    return status
