"""Makes the drafters, gates, rules and losses that a config names, and calls nothing else."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import specdec
from specdec.cli.class_source import is_declared
from specdec.errors import SpecdecError, first_line
from specdec.options.schema import Config

T = TypeVar("T")

CLASS_NAME = re.compile(r"(?:(?!__)[^\W\d]\w*\.)+(?!__)\w+")
HYDRA_KEYS = ("_args_", "_partial_", "_recursive_", "_convert_")


def check_named_classes(node: Any, typed: list[str]) -> None:
    """Refuses, without importing it, a class whose source does not derive from one of ours.

    A class that the user named in the `typed` words of the command line is trusted.
    """
    vouched = set(re.findall(r"[\w.]+", " ".join(word for word in typed if "_target_" in word)))
    _search_current_folder()
    for name in _named_classes(node):
        try:
            is_known = name in vouched or is_declared(name)
        except (SyntaxError, ImportError, ValueError) as error:
            raise SpecdecError(f"Cannot read {name}: {first_line(error)}. Fix it.") from error
        if not is_known:
            raise SpecdecError(
                f"The config names {name}, but no source here shows that to be a drafter, a gate, "
                "a rule or a loss. If it is one, give its _target_= on the command line."
            )


def drop_inherited(config: Config, typed: Collection[str]) -> None:
    """A class that replaces a named one gets only those of its arguments that it takes."""
    for prefix in [name.removesuffix("_target_") for name in typed if name.endswith("._target_")]:
        node = _node_at(config, prefix)
        if not node.get("_target_"):
            continue
        cls: Any = _find_class(node["_target_"])
        taken = inspect.signature(cls.__init__).parameters
        if all(argument.kind is not argument.VAR_KEYWORD for argument in taken.values()):
            within = (other.removeprefix(prefix) for other in typed if other.startswith(prefix))
            given = {other.partition(".")[0] for other in within}
            for inherited in node.keys() - taken.keys() - given:
                del node[inherited]


def make(node: dict[str, Any], kind: type[T]) -> T:
    """Every class in `node` is checked before the first is called."""
    _search_current_folder()
    classes = {name: _find_class(name) for name in _named_classes(node)}
    if not issubclass(classes.get(name := node.get("_target_", ""), object), kind):
        raise SpecdecError(f"{name} is no {kind.__name__}. Derive it from specdec.{kind.__name__}.")
    return _made(node, classes)


def _node_at(config: Config, prefix: str) -> dict[str, Any]:
    node: Any = config
    for key in prefix.split(".")[:-1]:
        if isinstance(node, list):
            node = node[int(key)]
        else:
            node = node.get(key, {}) if isinstance(node, dict) else getattr(node, key)
    return node


def _search_current_folder() -> None:
    if os.getcwd() not in sys.path:  # as `python -m` would, but behind the installed packages
        sys.path.append(os.getcwd())


def _named_classes(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if key := next((key for key in HYDRA_KEYS if key in node), None):
            raise SpecdecError(f"A class takes its arguments by name alone. Remove {key}.")
        if (name := node.get("_target_")) is not None:
            if not (isinstance(name, str) and CLASS_NAME.fullmatch(name)):
                raise SpecdecError(f"{str(name)[:80]!r} names no class. Write MODULE.CLASS.")
            yield name
        node = list(node.values())
    if isinstance(node, list):
        for inner in node:
            yield from _named_classes(inner)


def _find_class(name: str) -> type:
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # a user's module may raise anything
        raise SpecdecError(f"Cannot import {name}: {first_line(error)}. Check it.") from error
    kinds = specdec.Drafter, specdec.Gate, specdec.AcceptRule, specdec.Loss
    if not (isinstance(found, type) and issubclass(found, kinds)):
        raise SpecdecError(
            f"{name} is no Drafter, Gate or AcceptRule, nor a Loss, and a config calls nothing "
            "else. Name a class that derives from one."
        )
    return found


def _made(node: Any, classes: dict[str, type]) -> Any:
    if isinstance(node, list):
        return [_made(item, classes) for item in node]
    if not isinstance(node, dict):
        return node
    arguments = {key: _made(value, classes) for key, value in node.items() if key != "_target_"}
    if (name := node.get("_target_")) is None:
        return None if "_target_" in node else arguments
    try:
        return _construct(classes[name], arguments)
    except SpecdecError:
        raise
    except Exception as error:
        message = f"Cannot make {name}: {first_line(error)}. Check its options."
        raise SpecdecError(message) from error


def _construct(cls: Any, arguments: dict[str, Any]) -> Any:
    """`online` is an option of every drafter: true, or the arguments of `OnlineDrafter`."""
    if (
        not issubclass(cls, specdec.Drafter)
        or "online" in inspect.signature(cls.__init__).parameters
    ):
        return cls(**arguments)
    online = arguments.pop("online", None)
    if not isinstance(online, bool | dict | None):
        raise SpecdecError(f"drafter.online must be true or false, not {online!r}.")
    drafter = cls(**arguments)
    if online is None or online is False:
        return drafter
    return specdec.OnlineDrafter(drafter, **{} if online is True else online)
