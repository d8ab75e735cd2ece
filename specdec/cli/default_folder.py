"""The folder of a command that has no output_dir: a new one, or the one it left unfinished."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from importlib import resources
from itertools import count
from pathlib import Path

import yaml
from hydra.errors import HydraException

from specdec.cli.arguments import CHOSEN_CUSTOM, Arguments
from specdec.options.config import compose_config, saved_options
from specdec.options.paths import with_short_paths
from specdec.options.saved import UNREADABLE, read_saved_config
from specdec.options.schema import defaults
from specdec.store.files import locking
from specdec.store.kinds import QUANTIZE_RECORD

log = logging.getLogger(__name__)

OUTPUTS = Path("outputs")
RESUMABLE = ("run", "quantize")
MARKER = ".unfinished."  # the command's digest follows
OLDER_MARKER = ".unfinished[-_]"  # its digest covers the configs of release 0.1 or 0.2


@contextmanager
def default_folder(command: str, words: list[str], arguments: Arguments) -> Iterator[Path]:
    """outputs/<date and time>. A marker stays in it until the command succeeds."""
    now = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = (now if n == 1 else f"{now}_{n}" for n in count(1))
    fresh = next(OUTPUTS / name for name in names if not (OUTPUTS / name).exists())
    if command not in RESUMABLE or arguments.output_dir is not None:
        yield fresh
        return

    name = MARKER + _digest([command, *words])
    older = OUTPUTS.glob(f"*/{OLDER_MARKER}*")
    left = [*OUTPUTS.glob(f"*/{name}"), *(m for m in older if _holds(m.parent, command, arguments))]
    with ExitStack() as locks:
        free = (m for m in sorted(left, reverse=True) if locks.enter_context(locking(m)))
        marker = next(free, fresh / name)
        if marker in left:
            log.info("Going on with %s, which this command left unfinished.", marker.parent)
        else:
            with suppress(OSError):  # a config may name a folder elsewhere
                fresh.mkdir(parents=True, exist_ok=True)
                locks.enter_context(locking(marker))
        succeeded = False
        try:
            yield marker.parent
            succeeded = True
        finally:
            if succeeded or not any(marker.parent.rglob("*.json")):
                with suppress(OSError):
                    marker.unlink()
                    marker.parent.rmdir()  # these two go only if they are empty
                    OUTPUTS.rmdir()


def _holds(folder: Path, command: str, arguments: Arguments) -> bool:
    """Whether this command made the folder, by its records. An older marker's digest cannot say."""

    def typed(overrides: list[str]) -> list[str]:
        return [word.lstrip("+") for word in overrides if word not in CHOSEN_CUSTOM]

    with suppress(*UNREADABLE, HydraException):
        if arguments.sweeps:
            sweep = yaml.safe_load((folder / "multirun.yaml").read_bytes())["hydra"]["overrides"]
            return typed(sweep["task"]) == typed(arguments.overrides) and (
                (folder / "0" / QUANTIZE_RECORD).exists()
                if command == "quantize"
                else read_saved_config(folder / "0")["prompt"] == arguments.prompt
            )
        if not arguments.flags:
            config = compose_config(arguments.overrides)
            if command == "quantize":
                source = json.loads((folder / QUANTIZE_RECORD).read_bytes())["source"]
                saved = Path(source["model"]).name, source["weights"]
                return saved == (Path(config.target.path).name, config.target.weights)
            config = replace(config, prompt=arguments.prompt or config.prompt)
            asked = saved_options(config)
            return with_short_paths(read_saved_config(folder, asked)) == asked
    return False


def _digest(words: list[str]) -> str:
    """Hashes the command line and the configs that it may read, since an edit makes another job."""
    files = _configs(Path(str(resources.files("specdec.configs") / "config.yaml")).parent)
    for word in words:  # a config file, or a folder of them after a flag
        files += [Path(word)] if word.endswith((".yaml", ".yml")) else _configs(Path(word))
    digest = hashlib.sha256(json.dumps([words, defaults()]).encode())
    for file in files:
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _configs(folder: Path) -> list[Path]:
    return (
        sorted([*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]) if os.path.isdir(folder) else []
    )
