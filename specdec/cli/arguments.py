"""Turns a command line into one that Hydra accepts."""

import itertools
import math
import os
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from specdec.cli.sweep_check import BadSweep, count_values
from specdec.errors import SpecdecError
from specdec.options.config import QUESTION_MARKS
from specdec.options.option import MISSING
from specdec.options.saved import NEWER_ARGUMENTS, escape_interpolation
from specdec.options.schema import CLASS_GROUPS, OPTIONS, Config, find_option, kind_of

GROUPS = [name for name, found in OPTIONS.items() if found.is_group]
# Each of these options, when it is given without its group, chooses the group's `custom`.
CUSTOM = {"target": "target.path"} | {group: f"{group}._target_" for group in CLASS_GROUPS}
CHOSEN_CUSTOM = {f"{group}=custom" for group in CUSTOM}
MAX_ARMS = 32
FLAGS = ("-m", "--multirun", "--resolve")
FLAG_WITH_VALUE = re.compile("--config-(path|name|dir)|--cfg|--package|-c[pnd]?|-p")

# specdec makes its own folders and logs.
HYDRA_SETTINGS = (
    "hydra.run.dir=.",
    "hydra.sweep.dir='${output_folder:${oc.select:output_dir,null}}'",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "++hydra.callbacks.check._target_=specdec.cli.sweep_check.SweepCheck",
)


@dataclass
class Arguments:
    words: list[str]  # as they were typed
    flags: list[str]
    overrides: list[str]
    prompt: str | None = None  # any text, which Hydra's grammar would not take
    output_dir: str | None = None  # as it was typed
    compares: bool = False  # whether lists of values are the arms of one run

    @property
    def sweeps(self) -> bool:
        return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & {*self.flags, *self.overrides})

    @property
    def has_config_file(self) -> bool:
        return "--config-path" in self.flags or "-cp" in self.flags

    @property
    def names(self) -> list[str]:
        """The names of the options that were typed. drafter@also.b counts as also.b."""
        keys = [word.partition("=")[0] for word in self.overrides if word not in CHOSEN_CUSTOM]
        names = [key.lstrip("+~").rpartition("@")[2] for key in keys]
        return names if self.prompt is None else [*names, "prompt"]


def split_arguments(words: list[str]) -> Arguments:
    arguments, rest = Arguments(words, [], []), iter(words)
    for word in rest:
        key, equals, value = word.partition("=")
        if kind_of(key.lstrip("+")) in ("text", "verbatim"):
            value = _as_unicode(key, value)
            word = key + equals + value
        elif re.search("[\udc80-\udcff]", word):  # the records could not hold such a path
            raise SpecdecError(
                f"{word[:60]} is not in the locale's encoding. Set LANG to match, or rename it."
            )
        if FLAG_WITH_VALUE.fullmatch(key):
            value = value if equals else next(rest, "")
            is_folder = key in ("--config-path", "-cp")  # Hydra would look beside its caller
            arguments.flags += [key, os.path.abspath(value) if is_folder else value]
        elif word == "--compare":
            arguments.compares = True
        elif word in FLAGS:
            arguments.flags.append(word)
        elif word.startswith("-"):
            raise SpecdecError(f"Unknown flag {key}. Options are written name=value; see --help.")
        elif equals and key.lstrip("+") == "prompt":
            arguments.prompt = value
        elif word.endswith((".yaml", ".yml")) and (not equals or os.path.isfile(word)):
            arguments.flags += _saved_config(Path(word))
        elif equals or word.startswith("~"):
            arguments.overrides.append(word)
            if key == "output_dir":
                arguments.output_dir = os.path.expanduser(value)
        else:
            raise SpecdecError(
                f"Cannot read {word[:60]!r}. Options are written name=value, and text with spaces "
                'needs quotes, as in prompt="Why is the sky blue?".'
            )
    takes_lists = arguments.sweeps or arguments.compares
    arguments.overrides = [_quote(word, takes_lists) for word in arguments.overrides]
    for word in arguments.overrides:
        if (override := _parse(word)) is None:
            raise SpecdecError(
                f"Cannot read {word[:60]!r}. Put the value in quotes: 'name=\"value\"'."
            )
        if override.is_sweep_override() and not takes_lists:
            raise SpecdecError(
                f"{word[:60]} has several values. Add -m to sweep over them or --compare, "
                "or quote it."
            )
    _settle_groups(arguments)
    return arguments


def split_arms(command: str, arguments: Arguments) -> list[list[str]]:
    """The overrides of each arm under --compare, as -m would give them to each job."""
    if command != "run" or arguments.sweeps:
        raise SpecdecError("--compare goes with `specdec run`, and without -m.")
    overrides = OverridesParser.create().parse_overrides(arguments.overrides)
    unlisted = ValueType.GLOB_CHOICE_SWEEP, ValueType.INTERVAL_SWEEP
    if any(override.value_type in unlisted for override in overrides):
        raise SpecdecError("--compare needs lists or ranges. Write the values out.")
    try:
        arms = math.prod(map(count_values, overrides))
    except BadSweep as error:
        raise SpecdecError(str(error)) from None
    if not 2 <= arms <= MAX_ARMS:
        raise SpecdecError(
            f"--compare takes from 2 to {MAX_ARMS} arms, not {arms:,}. "
            "List an option's values, as in gate=cost,bandit."
        )
    choices = {override.get_key_element(): _choices(override) for override in overrides}
    return [list(words) for words in itertools.product(*choices.values())]


def _choices(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def _as_unicode(key: str, text: str) -> str:
    """Bytes that the locale could not decode arrive as surrogates. They are taken for UTF-8."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise SpecdecError(
            f"{key}= is neither UTF-8 nor in the locale's encoding. Set LANG to the terminal's."
        ) from None


def _settle_groups(arguments: Arguments) -> None:
    given = dict(word.partition("=")[::2] for word in arguments.overrides)
    saved = arguments.has_config_file
    for group in given.keys() & set(GROUPS):
        if group == "data" and given[group].startswith("{"):
            continue  # its options, not its name
        if saved:
            raise SpecdecError(
                f"A saved config has fixed its {group}. Edit it, or use {group}.NAME=."
            )
        if given[group] == "null":
            advice = "Use drafter=none." if group == "drafter" else "Leave it out for the default."
            raise SpecdecError(f"{group} cannot be null. {advice}")
    arguments.overrides = [
        f"++{word.lstrip('+')}" if _may_add(word.partition("=")[0], saved) else word
        for word in arguments.overrides
    ]
    # Someone's own model or class must not inherit the default one's settings.
    for group, option in CUSTOM.items():
        if not saved and group not in given and option in arguments.names:
            arguments.overrides.insert(0, f"{group}=custom")


def _may_add(key: str, saved: bool) -> bool:
    """Whether an option is to be set if the config has it, and added if not."""
    name = key.lstrip("+")
    *within, last = name.split(".")
    if name.startswith(("chat.template_kwargs", "train.loss.", "report.names")):
        return True
    if within and within[0] in (*CLASS_GROUPS, "also"):
        is_newer = any(last in arguments for arguments in NEWER_ARGUMENTS.values())
        is_open = "recipe" in within or (
            within[0] in ("drafter", "also") and "online" in (*within, last)
        )
        return key != name or last == "_target_" or is_open or (saved and is_newer)
    # A saved config holds neither the options that are never saved nor those that are newer.
    return saved and name in OPTIONS


def _saved_config(path: Path) -> list[str]:
    if not path.is_file():
        raise SpecdecError(f"There is no config file {path}. Check the path.")
    return ["--config-path", str(path.parent.absolute()), "--config-name", path.name]


def _quote(override: str, sweeps: bool) -> str:
    """Takes paths and text as they were typed. In a sweep, commas keep their meaning."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    found, kind = find_option(name), kind_of(name)
    if found is None or kind in ("value", "class") or value == "null" or not equals:
        return override
    if kind != "verbatim":
        is_list = found.many and value.startswith("[") and value.endswith("]")
        is_mapping = isinstance(found.default, dict) and name in OPTIONS
        is_swept = sweeps and found.sweeps and "," in value and _parse(override)
        if is_list or is_mapping or is_swept or value.startswith(("'", '"')):
            return override
    if kind == "path_or_value" and not _is_text(override):
        return override
    if kind in ("text", "verbatim"):
        value = QUESTION_MARKS if value == MISSING else escape_interpolation(value)
    else:
        value = os.path.expanduser(value)
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def _is_text(word: str) -> bool:
    """Whether Hydra finds no number, list or mapping in it."""
    override = _parse(word)
    return override is None or override.is_sweep_override() or isinstance(override.value(), str)


def _parse(word: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(word)
    except (HydraException, ValueError):  # the second for a number of thousands of digits
        return None


def option_names() -> set[str]:
    """Those of the schema, and the arguments of the drafters, gates and rules that ship."""
    arguments = {
        f"{group}.{key}"
        for group in CLASS_GROUPS
        for node in shipped(group).values()
        for key in node.keys() - {"defaults", "auto"}
    }
    return arguments | OPTIONS.keys()


def find_drafter(kind: str) -> tuple[str | None, dict[str, Any]]:
    """The `drafter=` that makes this class, and its default arguments, if it is built in."""
    built_in = {node.get("_target_"): (name, node) for name, node in shipped("drafter").items()}
    return built_in.get(kind, (None, {}))


def settle_auto(config: Config, command: str, arguments: Arguments) -> None:
    """Under `drafter=auto`, an option of the drafter, typed or in a file, is the small model's."""
    typed = arguments.names
    if "target.path" in typed and "target.drafters" not in typed:
        config.target.drafters = []  # they are another model's
    if not config.drafter.get("auto"):
        return
    usual = shipped("drafter")["model"] | {"path": config.target.small_model, "auto": True}
    options = [name for name in typed if name.startswith(("drafter.", "target.small_model"))]
    if command in ("train", "export") or options or config.drafter != usual:
        if "drafter=auto" in arguments.overrides:
            cause = f"takes no {options[0]}" if options else "cannot be trained, exported or set"
            raise SpecdecError(f"drafter=auto {cause}. Name the drafter, as in drafter=model.")
        del config.drafter["auto"]


def shipped(group: str) -> dict[str, dict[str, Any]]:
    files = (resources.files("specdec.configs") / group).iterdir()
    return {Path(file.name).stem: yaml.safe_load(file.read_bytes()) for file in files}
