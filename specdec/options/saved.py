"""A job's config.yaml, as plain data. Nothing in it is resolved or run here."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from specdec.options.option import MISSING
from specdec.options.schema import FIELDS, defaults
from specdec.store.files import write_text
from specdec.store.kinds import CONFIG
from specdec.text.parsers import TAG, parse_yaml

UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError, yaml.YAMLError)
# The saved options that a replay chooses. All others are its trace's.
REPLAY_OPTIONS = [
    name for name, found in FIELDS.items() if "replay" in found.commands and found.effect != "none"
]
# By class, the arguments that an older config lacks, and the value that each then has.
NEWER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "specdec.CostGate": {"nodes": 31, "beam": 1, "memory": 0},
    "specdec.FixedGate": {"nodes": 0, "beam": 4},
    "drafters.ModelDrafter": {
        "prompt_tokens": None,
        "draft_vocab": None,
        "text_vocab": None,
        "recipe": {},
        "adapted": False,
        "copies": False,
        "guesses": 0,
        "use_taps": True,
    },
    "drafters.MixDrafter": {"enough": None, "calibration": None},
    "drafters.Eagle3Drafter": {"text_vocab": None, "recipe": {}},
    "drafters.DSparkDrafter": {"text_vocab": None, "recipe": {}},
    "drafters.MtpDrafter": {"text_vocab": None, "recipe": {"lookup": False}},
    "drafters.DFlashDrafter": {"text_vocab": None},
    "drafters.DFlash2Drafter": {"text_vocab": None, "recipe": {"lookup": False}},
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
    write_text(folder / CONFIG, config_text(options))


def config_text(options: Mapping[str, Any]) -> str:
    escaped = escape_interpolation(options)
    return yaml.dump(escaped, None, _Dumper, sort_keys=False, allow_unicode=True)


def read_saved_config(folder: Path, asked: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The options that were written, and the default of each that is newer than the file.

    `asked` is a job to compare it with. A config from before `gate.memory` reruns with 0, while the
    command that wrote it now asks for more. Both must know the folder, so it takes the asked value.
    """
    text = (folder / CONFIG).read_text(encoding="utf-8")
    saved = _unescaped(dict(parse_yaml(text)))
    if asked and "memory" in (gate := asked.get("gate") or {}):
        saved = _filled(saved, {"gate": {"memory": gate["memory"]}})
    return with_defaults(saved)


def replay_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """What ran in a replay: its own options, and its trace's, if that kept them."""
    traced: dict[str, Any] = {}
    with suppress(*UNREADABLE):
        traced = read_saved_config(Path(given["trace"] or os.devnull).expanduser())
    return traced | {name: given[name] for name in (*REPLAY_OPTIONS, "output_dir")}


def saved_part(options: Mapping[str, Any], training: bool = False) -> dict[str, Any]:
    """Those that can change a job's results. `output_dir` is cleared, so a rerun gets its own."""
    left_out = ["none"] if training else ["none", "training"]
    saved = {name: value for name, value in options.items() if FIELDS[name].effect not in left_out}
    target = {k: v for k, v in saved["target"].items() if FIELDS[f"target.{k}"].effect != "none"}
    return saved | {"target": target, "output_dir": None}


SAVED_DEFAULTS = saved_part(defaults())


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    return upgraded(_filled(options, SAVED_DEFAULTS))


def upgraded(node: Any) -> Any:
    """Gives each class, at any depth, its arguments in the form that they are saved in today."""
    if not isinstance(node, dict):
        return node
    node = {key: upgraded(value) for key, value in node.items()}
    if str(node.get("draft_vocab")).isdecimal():  # release 0.2 saved a count as text
        node["draft_vocab"] = int(node["draft_vocab"])
    return _filled(node, NEWER_ARGUMENTS.get(str(node.get("_target_")), {}))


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


def _filled(options: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(options)
    for name, default in usual.items():
        if isinstance(default, dict) and isinstance(filled.get(name, {}), dict):
            filled[name] = _filled(filled.get(name, {}), default)
        elif default != MISSING:
            filled.setdefault(name, default)
    return filled
