"""Where a command writes: the default folder, and the refusal of one that holds another job."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib import resources
from itertools import count
from pathlib import Path
from typing import cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specdec.cli.config import Config, read_config, saved_options, to_yaml
from specdec.errors import SpecdecError
from specdec.files import check_is_folder, claiming

log = logging.getLogger(__name__)

OUTPUTS = Path("outputs")


def check_folder(folder: Path, config: Config) -> None:
    """Refuses a folder that holds a job with other options. An older file may lack newer ones."""
    check_is_folder(folder)
    if (
        not (saved := folder / "config.yaml").exists()
        or saved.read_bytes() == to_yaml(config).encode()
    ):
        return
    with suppress(ValueError, yaml.YAMLError, OmegaConfBaseException):
        if saved_options(read_config(cast(DictConfig, OmegaConf.load(saved)))) == saved_options(
            config
        ):
            return
    raise SpecdecError(f"{folder} holds a run with other options. Choose another output_dir.")


@contextmanager
def default_folder(words: list[str], resumes: bool) -> Iterator[Path]:
    """outputs/<date and time>, or the folder that the same command left unfinished.

    A marker that is named after the command stays in the folder until the command succeeds.
    """
    now = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = (now if n == 1 else f"{now}_{n}" for n in count(1))
    fresh = next(OUTPUTS / name for name in names if not (OUTPUTS / name).exists())
    if not resumes or any(word.startswith("output_dir=") for word in words):
        yield fresh
        return

    name = f".unfinished-{_digest(words)}"
    with ExitStack() as claims:
        left = sorted(OUTPUTS.glob(f"*/{name}"), reverse=True)
        marker = next((m for m in left if claims.enter_context(claiming(m))), fresh / name)
        if marker in left:
            log.info("Going on with %s, which this command left unfinished.", marker.parent)
        else:
            with suppress(OSError):  # a config may name a folder elsewhere
                fresh.mkdir(parents=True, exist_ok=True)
                marker.touch()
                claims.enter_context(claiming(marker))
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


def _digest(words: list[str]) -> str:
    """Of the words, and of the configs that they may bring in, since an edit makes another job."""
    files = _configs(Path(str(resources.files("specdec.configs") / "config.yaml")).parent)
    for word in words:  # a config file, or a folder of them after a flag
        files += [Path(word)] if word.endswith((".yaml", ".yml")) else _configs(Path(word))
    digest = hashlib.sha256(json.dumps(words).encode())
    for file in files:
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _configs(folder: Path) -> list[Path]:
    return (
        sorted([*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]) if os.path.isdir(folder) else []
    )
