"""A job's config.yaml, as plain data. Nothing in it is resolved or run here."""

import functools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from specdec.store.files import write_text
from specdec.text.parsers import TAG, parse_yaml

CONFIG = "config.yaml"
# Options that are left out of config.yaml. They do not affect what a job measures, and a rerun
# must never upload or listen unasked.
UNSAVED = (
    *("skip_finished", "logger", "wandb", "runs", "baseline", "report", "export", "quantize"),
    *("host", "port", "serve", "recommend", "explain"),
)
# The options that a replay chooses. All others are its trace's.
REPLAY_OPTIONS = ("gate", "accept", "batch_size", "costs", "foreign_costs", "trace", "repeat")
# By class, the arguments that an older config may omit, and the value that each then has.
IMPLIED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "specdec.CostGate": {"nodes": 31, "beam": 1},
    "specdec.FixedGate": {"nodes": 0, "beam": 4},
    "drafters.ModelDrafter": {
        **dict.fromkeys(["prompt_tokens", "draft_vocab", "text_vocab"]),
        "recipe": {},
        "adapted": False,
    },
    "drafters.MixDrafter": {"enough": None, "calibration": None},
    **{
        f"drafters.{own}Drafter": {"text_vocab": None, "recipe": {}} for own in ("Eagle3", "DSpark")
    },
    **{f"drafters.{own}Drafter": {"text_vocab": None} for own in ("Mtp", "DFlash", "DFlash2")},
}
# A number to Hydra, but text to PyYAML, such as 1e-3.
EXPONENT = re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+\Z", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        # Only double quotes keep every kind of line end, and text that looks like a number.
        if isinstance(data, str) and (not data.isprintable() or EXPONENT.match(data)):
            return self.represent_scalar(f"{TAG}str", data, style='"')
        return super().represent_data(data)


def write_config(folder: Path, options: Mapping[str, Any]) -> None:
    escaped = escape_interpolation(options)
    write_text(
        folder / CONFIG, yaml.dump(escaped, None, _Dumper, sort_keys=False, allow_unicode=True)
    )


def read_saved_config(folder: Path) -> dict[str, Any]:
    """The options that were written, and the default of each that is newer than the file."""
    text = (folder / CONFIG).read_text(encoding="utf-8")
    return with_defaults(_unescaped(dict(parse_yaml(text))))


def replay_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """What ran in a replay: its own options, and its trace's, if that kept them."""
    traced: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
        traced = read_saved_config(Path(given["trace"] or os.devnull).expanduser())
    return traced | {name: given[name] for name in (*REPLAY_OPTIONS, "output_dir")}


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    return with_implied_arguments(_filled(options, _saved_defaults()))


def with_implied_arguments(node: Any) -> Any:
    """Fills in `IMPLIED_ARGUMENTS` for each drafter and gate, at any depth."""
    if not isinstance(node, dict):
        return node
    nested = {key: with_implied_arguments(value) for key, value in node.items()}
    return _filled(nested, IMPLIED_ARGUMENTS.get(str(node.get("_target_")), {}))


def escape_interpolation(value: Any) -> Any:
    """Keeps Hydra from reading `${` in a user's text as an interpolation."""
    return _replace_in_texts(value, r"(\\*)\$\{", r"\1\1\\${")


def _unescaped(value: Any) -> Any:
    return _replace_in_texts(value, r"(?<!\\)(\\*)\1\\\$\{", r"\1${")


def _replace_in_texts(value: Any, pattern: str, new: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _replace_in_texts(item, pattern, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_in_texts(item, pattern, new) for item in value]
    return re.sub(pattern, new, value) if isinstance(value, str) else value


def _filled(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(options)
    for name, default in defaults.items():
        value = filled.setdefault(name, default)
        if isinstance(value, dict) and isinstance(default, dict):
            filled[name] = _filled(value, default)
    return filled


@functools.cache
def _saved_defaults() -> dict[str, Any]:
    defaults = yaml.safe_load((resources.files("specdec.configs") / CONFIG).read_bytes())
    return {k: v for k, v in defaults.items() if k not in ("defaults", "train", *UNSAVED)}
