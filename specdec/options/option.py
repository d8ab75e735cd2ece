"""What is known about an option, beside its name and its type."""

import copy
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from specdec.errors import SpecdecError, check_integer, check_number

MISSING: Any = "???"  # Hydra's mark for a value that must be given

Kind = Literal[
    "value",  # read by Hydra's grammar
    "text",  # taken as typed
    "verbatim",  # taken as typed, even if it starts with a quote
    "path",  # taken as typed, and saved with ~ for the home folder
    "path_or_value",  # a path, unless it is a number or a list
    "class",  # `_target_` and its arguments
]
Effect = Literal[
    "none",  # it changes no result, so it is not saved
    "training",  # only `train` saves it
    "input",  # it is saved, and runs that differ in it may be pooled
    "method",  # it tells one method from another
    "decoding",  # as "method", and it changes plain decoding too
]


@dataclass(frozen=True)
class Option:
    """An option in a section takes its effect, its commands and `shared` from the section."""

    default: Any
    help: str = ""
    kind: Kind = "value"
    effect: Effect = "input"
    commands: tuple[str, ...] = ()  # those that read it
    recorded_as: str | None = None  # the manifest's field that says what came of it
    shared: bool = False  # the arms of one run must agree on it
    is_group: bool = False  # NAME= chooses a file in configs/NAME
    many: bool = False  # it takes one text or a list of them
    sweeps: bool = True  # under -m, commas separate its values
    typed_only: bool = False  # a config file may not switch it on
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the commands that differ


def option(default: Any, help: str = "", **facts: Any) -> Any:
    """Declares a field of a section. `default` may be a section's class. See `Option`."""
    metadata = {"default": default, "help": help, **facts}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def at_least(low: int) -> tuple[float, float]:
    return low, math.inf


def declared(section: type, prefix: str = "", **inherited: Any) -> Iterator[tuple[str, Option]]:
    """Every option and section within a section, by its dotted name."""
    for entry in fields(section):
        found = Option(**inherited | dict(entry.metadata))
        yield prefix + entry.name, found
        if isinstance(found.default, type):
            passed_on = {name: getattr(found, name) for name in ("effect", "commands", "shared")}
            yield from declared(found.default, f"{prefix}{entry.name}.", **passed_on)


def check_values(section: Any, prefix: str = "") -> None:
    """Refuses a value that its option's declaration rules out."""
    for entry in fields(section):
        name, value = prefix + entry.name, getattr(section, entry.name)
        if is_dataclass(entry.type):
            check_values(value, f"{name}.")
        elif value is not None or not _is_optional(entry):
            _check_value(name, value, entry)


def _is_optional(entry: Field[Any]) -> bool:
    return type(None) in getattr(entry.type, "__args__", ())


def _check_value(name: str, value: Any, entry: Field[Any]) -> None:
    facts = Option(**entry.metadata)
    if facts.limits and entry.type in (int, int | None):
        check_integer(name, value, int(facts.limits[0]), facts.limits[1])
    elif facts.limits:
        check_number(name, value, *facts.limits)
    elif facts.choices and value not in facts.choices:
        raise SpecdecError(f"Unknown {name} {value!r}. Choose {' or '.join(facts.choices)}.")
    elif entry.type is bool and not isinstance(value, bool):
        raise SpecdecError(f"{name} must be true or false, not {value!r}.")
    elif facts.kind == "path" and not facts.many and not isinstance(value, str | os.PathLike):
        raise SpecdecError(f"{name} must be a name or a path, not {value!r}.")
