"""Reads the config files that Hydra asks for as data, since they may be someone else's.

Left alone, Hydra would expand any alias, read the environment for `${oc.env:NAME}`, and call what
a file names as a launcher, a callback or a log handler.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from specdec.errors import SpecdecError, first_line
from specdec.options.config import QUESTION_MARKS
from specdec.options.option import MISSING
from specdec.options.saved import EXPONENT
from specdec.options.schema import kind_of
from specdec.text.encodings import read_text
from specdec.text.parsers import MAX_CHARACTERS, TAG, compose_yaml, construct_yaml

MAX_VALUES = 5000
MAX_REFERENCES = 12  # references to references multiply, as aliases do
SHIPPED = "pkg://specdec.configs"  # Hydra imports any package on its search path
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^}]*)")  # that no backslash escapes
REFERENCE = re.compile(r"\s*[\w.\[\]-]+\s*")
DATE = re.compile(r"now:[\w%:./ -]*")


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's file reader, made safe. A launcher's process registers it only under this name."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = read_text(file, MAX_CHARACTERS)
            header = self._get_header_dict(text[:512])
            if config_path.lstrip("/").startswith("hydra/") or "hydra" in str(header["package"]):
                raise _not_for_a_file("Hydra's own settings")
            options = OmegaConf.create(read_options(text))
        except ValueError as error:
            cause = first_line(error).rstrip(".")
            raise SpecdecError(f"Cannot use the config {file}: {cause}.") from None
        return ConfigResult(self.provider, self.full_path(), options, header)


@contextmanager
def files_as_data() -> Iterator[None]:
    """Hydra has no public way to replace its reader of files."""
    Plugins.instance()  # registers the original
    readers = SourcesRegistry.instance().types
    original, readers["file"] = readers["file"], FileConfigSource
    try:
        yield
    finally:
        readers["file"] = original


def read_options(text: str) -> dict[str, Any]:
    root = compose_yaml(text, MAX_VALUES)
    scalars = list(_scalars(root, ""))
    references = sum(_count_references(node.value, name) for name, node in scalars)
    if references > MAX_REFERENCES:
        raise ValueError(f"it refers to other options over {MAX_REFERENCES} times. Write them out")
    for name, node in scalars:
        _settle_type(node, name)
    options = construct_yaml(root) or {}
    if not isinstance(options, dict):
        raise ValueError("it holds no mapping of options to values. Write NAME: VALUE")
    _check_choices("defaults", options.get("defaults"))
    _check_hydra(options.get("hydra") or {})
    return options


def _scalars(node: yaml.Node | None, name: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    """Yields each scalar with its option's dotted name. A list's items take the list's name."""
    if isinstance(node, yaml.ScalarNode):
        yield name, node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _scalars(item, name)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            inner = name if key.tag == f"{TAG}merge" else f"{name}.{key.value}".lstrip(".")
            yield from _scalars(value, inner)


def _count_references(text: str, name: str) -> int:
    found = INTERPOLATION.findall(text)
    for inside in found:
        if not (REFERENCE.fullmatch(inside) or (name == "output_dir" and DATE.fullmatch(inside))):
            raise ValueError(
                f"{name} holds ${{{inside[:40]}}}, but a file may refer only to other options. "
                "Give it on the command line, or write \\${ for the text itself"
            )
    return len(found)


def _settle_type(node: yaml.ScalarNode, name: str) -> None:
    """Text stays as it was typed, even 1.50, no or ???. Elsewhere 1e-3 is a number, as in Hydra."""
    kind = kind_of(name)
    if kind in ("text", "verbatim") and node.value == MISSING:
        node.value = QUESTION_MARKS
    if kind in ("text", "verbatim", "path"):
        node.tag = node.tag if node.tag == f"{TAG}null" else f"{TAG}str"
    elif not node.style and EXPONENT.match(node.value):
        node.tag = f"{TAG}float"


def _check_hydra(settings: Any) -> None:
    if not isinstance(settings, dict):
        raise _not_for_a_file("hydra")
    if other := settings.keys() - {"sweeper", "searchpath"}:
        raise _not_for_a_file(f"hydra.{min(map(str, other))}")
    places = settings.get("searchpath") or []
    if not isinstance(places, list) or not all(map(_is_searchable, places)):
        raise _not_for_a_file(f"a hydra.searchpath other than {SHIPPED} and file://")
    sweeper = settings.get("sweeper") or {}
    if not isinstance(sweeper, dict) or sweeper.keys() - {"params"}:
        raise _not_for_a_file("any hydra.sweeper but its params")
    _check_choices("hydra.sweeper.params", sweeper.get("params"))


def _is_searchable(place: object) -> bool:
    return place == SHIPPED or str(place).startswith("file://")


def _check_choices(name: str, choices: object) -> None:
    """Hydra reads these a second time, as overrides, so even an escaped `${` would act."""
    if "$" in str(choices):
        raise ValueError(f"its {name} hold a $. Write the values out")
    for choice in choices if isinstance(choices, list) else [choices]:
        keys = choice if isinstance(choice, dict) else [choice]
        values = choice.values() if isinstance(choice, dict) and name == "defaults" else ()
        if any(re.search(r"\bhydra\b", str(word)) for word in (*keys, *values)):
            raise _not_for_a_file(f"Hydra's own settings among its {name}")


def _not_for_a_file(what: str) -> ValueError:
    return ValueError(f"a file may not give {what}. Remove that, or give it on the command line")
