"""Writes a drafter, a gate or a rule that was made in Python as a config would name it."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, Self

from specdec.options.option import MISSING

SETTABLE = ("width", "path")  # arguments whose attributes may change after construction


class Plugin:
    """Remembers the arguments that it was made with."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        plugin = super().__new__(cls)
        vars(plugin)["_arguments"] = args, kwargs  # a frozen dataclass would refuse setattr
        return plugin

    def __init__(self) -> None:
        """Refuses arguments, which `object` no longer does once `__new__` takes them."""


def as_data(value: Any) -> Any:
    """Plain data, with `_target_` for each plug-in, and ??? for what a config cannot hold."""
    if isinstance(value, Plugin):
        return {"_target_": _class_name(type(value)), **as_data(_named_arguments(value))}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy number
        return value.item()
    return value if type(value) in (str, int, float, bool, type(None)) else MISSING


def is_complete(data: Any) -> bool:
    """Whether `as_data` left nothing out."""
    if isinstance(data, dict | list):
        return all(map(is_complete, data.values() if isinstance(data, dict) else data))
    return data != MISSING


def _named_arguments(plugin: Plugin) -> dict[str, Any]:
    args, kwargs = plugin._arguments
    bound = inspect.signature(plugin.__init__).bind_partial(*args, **kwargs)  # type: ignore[misc]
    bound.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
            arguments[name] = getattr(plugin, name, value) if name in SETTABLE else value
    return arguments


def _class_name(cls: type) -> str:
    """The short name, such as drafters.NgramDrafter, if the class's package exports it."""
    package = cls.__module__.partition(".")[0]
    is_exported = getattr(sys.modules.get(package), cls.__qualname__, None) is cls
    return f"{package if is_exported else cls.__module__}.{cls.__qualname__}"
