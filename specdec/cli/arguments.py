"""Turns a command line into one that Hydra accepts."""

import functools
import math
import os
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from specdec.cli.config import CLASS_GROUPS, QUESTION_MARKS
from specdec.cli.sweep_check import BadSweep, count_values
from specdec.errors import SpecdecError
from specdec.options.saved import IMPLIED_ARGUMENTS, escape_interpolation

PATH_OPTIONS = (
    "output_dir",
    "costs",
    "trace",
    "runs",
    "baseline",
    "data.path",
    "target.path",
    "target.adapter",
    "target.calibration",
    "drafter.path",
    "drafter.draft_vocab",
    "train.answers",
    "train.init",
    "grammar.json_schema",
    "host",  # since one such as ::1 needs quotes too
)
# Each a string, or a [list] of them.
TEXT_OPTIONS = (
    *("stop", "data.categories", "data.column", "data.split", "data.template", "report.seen"),
    *("data.ignore", "wandb.project", "wandb.group", "image"),
)
GROUPS = ("target", "drafter", "gate", "accept", "data", "experiment")
# Each of these options, when it is given without its group, chooses the group's `custom`.
CUSTOM = {"target": "target.path"} | {group: f"{group}._target_" for group in CLASS_GROUPS}
CHOSEN_CUSTOM = {f"{group}=custom" for group in CUSTOM}
# Requests that come and go need a batch to join, and a client's answer is not to be cut short.
SERVING_DEFAULTS = {"batch_size": 32, "max_tokens": 4096}
MAX_ARMS = 32
FLAGS = ("-m", "--multirun", "--resolve")
FLAGS_WITH_VALUE = (
    *("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd"),
    *("--cfg", "-c", "--package", "-p"),
)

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
        return "-m" in self.flags or "--multirun" in self.flags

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
        if key.lstrip("+") in ("prompt", "grammar.regex", *TEXT_OPTIONS):
            value = _as_unicode(key, value)
            word = key + equals + value
        elif re.search("[\udc80-\udcff]", word):  # the records could not hold such a path
            raise SpecdecError(
                f"{word[:60]} is not in the locale's encoding. Set LANG to match, or rename it."
            )
        if key in FLAGS_WITH_VALUE:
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
    _settle_groups(arguments)
    return arguments


def split_arms(command: str, arguments: Arguments) -> list[list[str]]:
    """The overrides of each arm under --compare, as -m would give them to each job."""
    if command != "run" or arguments.sweeps:
        raise SpecdecError("--compare goes with `specdec run`, and without -m.")
    overrides = OverridesParser.create().parse_overrides(arguments.overrides)
    if any(
        own.value_type in (ValueType.GLOB_CHOICE_SWEEP, ValueType.INTERVAL_SWEEP)
        for own in overrides
    ):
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
    return BasicSweeper.split_arguments(overrides, None)[0]


def add_serving_defaults(command: str, arguments: Arguments) -> None:
    """Adds `SERVING_DEFAULTS` for a server, and only its batch size for a run under load.

    A config file, or a value on the command line, takes precedence.
    """
    under_load = ["batch_size"] if "load.rate" in arguments.names else []
    for name in SERVING_DEFAULTS if command == "serve" else under_load:
        if name not in arguments.names and not arguments.has_config_file:
            arguments.overrides.append(f"{name}={SERVING_DEFAULTS[name]}")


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
    for group in given.keys() & GROUPS:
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
    group, dot, name = key.lstrip("+").partition(".")
    if group == "chat" and name.partition(".")[0] == "template_kwargs":
        return True
    if key.lstrip("+").startswith(("train.loss.", "drafter.recipe.")):  # their readers check them
        return True
    if dot and group in CLASS_GROUPS:
        is_implied = any(name.rpartition(".")[2] in own for own in IMPLIED_ARGUMENTS.values())
        return key.startswith("+") or name == "_target_" or (saved and is_implied)
    # A saved config holds neither the options that are never saved nor those that are newer.
    return saved and key in option_names()


def _saved_config(path: Path) -> list[str]:
    if not path.is_file():
        raise SpecdecError(f"There is no config file {path}. Check the path.")
    return ["--config-path", str(path.parent.absolute()), "--config-name", path.name]


def _quote(override: str, sweeps: bool) -> str:
    """Takes paths and text as they were typed. In a sweep, commas keep their meaning."""
    key, _, value = override.partition("=")
    name = key.lstrip("+")
    is_regex, is_path = name == "grammar.regex", name in PATH_OPTIONS
    is_text = name in TEXT_OPTIONS and not (value.startswith("[") and value.endswith("]"))
    if not (is_regex or is_path or is_text) or value == "null":
        return override
    if not is_regex:  # in a regex, quotes and commas are literal
        is_swept = sweeps and name not in ("output_dir", "data.template") and "," in value
        if value[:1] in ("'", '"') or (is_swept and _parses(override)):
            return override
    text = os.path.expanduser(value) if is_path else escape_interpolation(value)
    text = QUESTION_MARKS if text == "???" and not is_path else text
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


@functools.cache
def option_names() -> set[str]:
    names = set()
    root = resources.files("specdec.configs")
    for key, value in yaml.safe_load((root / "config.yaml").read_text()).items():
        names |= {f"{key}.{sub}" for sub in value} if isinstance(value, dict) else {key}
    for group in CUSTOM:
        for file in (root / group).iterdir():
            names |= {f"{group}.{key}" for key in yaml.safe_load(file.read_text())}
    return names - {"defaults"} | set(GROUPS)


def drafter_name(kind: str) -> str | None:
    """The `drafter=` that makes this class, if it is built in."""
    files = (resources.files("specdec.configs") / "drafter").iterdir()
    names = {yaml.safe_load(file.read_text())["_target_"]: Path(file.name).stem for file in files}
    return names.get(kind)
