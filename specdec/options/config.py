"""From the options that Hydra composed to a checked `Config`, and from that to what is saved."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from operator import attrgetter
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from specdec.errors import SpecdecError
from specdec.options.option import MISSING, check_values
from specdec.options.paths import with_full_paths, with_short_paths
from specdec.options.saved import saved_part, upgraded
from specdec.options.schema import FIELDS, Config, batch_size_at, defaults

# OmegaConf reads the text ??? as a missing value, and has no escape for it. So a literal ??? is
# prefixed with a Unicode noncharacter, which `read_config` removes.
QUESTION_MARKS = "\ufdd0" + MISSING


def store_defaults(command: str = "") -> None:
    """Makes this command's defaults the first entry of configs/config.yaml."""
    ConfigStore.instance().store("specdec_defaults", defaults(command))


def read_config(composed: DictConfig, command: str = "") -> Config:
    """Resolves and checks the options. Those that a config file leaves out take their defaults."""
    OmegaConf.to_container(composed, throw_on_missing=True)  # the merge would fill in a default
    options = OmegaConf.merge(usual := defaults(command), composed)
    if options.batch_size is None:
        rate = OmegaConf.select(options, "load.rate")
        options.batch_size = usual["batch_size"] or batch_size_at(rate)
    config = cast(Config, OmegaConf.to_object(OmegaConf.merge(Config, options)))
    _settle(config)
    check_values(config)
    return config


def compose_config(overrides: Sequence[str]) -> Config:
    """The config that these overrides give from the files that ship.

    `hydra.compose` would read a running command's files, and fail if none is running.
    """
    loader = ConfigLoaderImpl(create_config_search_path("pkg://specdec.configs"))
    composed = loader.load_configuration("config", list(overrides), RunMode.RUN)
    with open_dict(composed):
        del composed["hydra"]
    return read_config(composed)


def saved_options(config: Config, training: bool = False) -> dict[str, Any]:
    return with_short_paths(saved_part(asdict(config), training))


def check_shared(configs: Sequence[Config]) -> None:
    """Refuses arms that differ in what belongs to the run as a whole."""
    for name, found in FIELDS.items():
        if found.shared or found.effect == "none":
            first, *others = map(attrgetter(name), configs)
            if any(other != first for other in others):
                raise SpecdecError(f"The arms of one run must share {name}. Sweep over it with -m.")


def _settle(section: Any, prefix: str = "") -> None:
    """Gives each value, in place, the form in which the commands take it."""
    for key, value in vars(section).items():
        name = prefix + key
        if is_dataclass(value):
            _settle(value, f"{name}.")
            continue
        if FIELDS[name].many:
            value = _as_texts(value) or copy.copy(FIELDS[name].default)
        elif value == QUESTION_MARKS:
            value = MISSING
        setattr(section, key, upgraded(with_full_paths(value, name)))


def _as_texts(value: object) -> list[str]:
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise SpecdecError(
            f"{str(value)[:60]} is neither text nor a list of it. Put each in quotes."
        )
    return [MISSING if item == QUESTION_MARKS else str(item) for item in items]
