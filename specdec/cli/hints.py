"""Writes options as the words of a command that gives exactly those values."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from specdec.options.saved import escape_interpolation

# Text that Hydra takes as it is: no number or keyword, and none of its grammar's characters.
BARE_TEXT = re.compile(r"(?!(?i:null|true|false|inf|nan)$)(?:[A-Za-z/]|\.+/)[\w./-]*", re.ASCII)


def option_word(name: str, value: Any) -> str:
    return f"{name}={_written(value)}"


def changed_options(
    prefix: str, options: Mapping[str, Any], usual: Mapping[str, Any]
) -> Iterator[str]:
    """The words that turn the section `usual` into `options`."""
    for key, value in options.items():
        name = f"{prefix}.{key}"
        if key not in usual:
            yield option_word(f"++{name}", value)
        elif isinstance(value, Mapping) and isinstance(usual[key], Mapping):
            yield from changed_options(name, value, usual[key])
        elif value != usual[key]:
            yield option_word(name, value)


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_written, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if BARE_TEXT.fullmatch(value):
        return value
    return QuotedString(escape_interpolation(value), Quote.double).with_quotes()
