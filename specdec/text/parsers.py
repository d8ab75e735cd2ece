"""Strict JSON and YAML parsers. Ambiguous input, or oversized YAML, raises a `ValueError`."""

import json
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

MAX_VALUES, MAX_CHARACTERS, MAX_LEVELS = 100_000, 4 << 20, 32  # YAML's, with aliases expanded
MAX_SOURCE = 8 * MAX_CHARACTERS  # PyYAML is slow, and reads a whole value before it can be counted
TAG = "tag:yaml.org,2002:"
OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[\d_]+|.*:.*")  # YAML reads 010 as 8, and 1:30 as 90


def parse_json(text: str) -> Any:
    return _JSON.decode(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it gives the key {key[:40]!r} twice")
    return mapping


# The decoder is not strict, so that a string may hold a raw tab or line end.
_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def parse_yaml(text: str) -> Any:
    return construct_yaml(compose_yaml(text))


def compose_yaml(text: str, max_values: int = MAX_VALUES) -> yaml.Node | None:
    if len(text) > MAX_SOURCE:
        raise ValueError(f"it is over {MAX_SOURCE >> 20} MB")
    try:
        _check_size(yaml.parse(text, yaml.SafeLoader), max_values)
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise _one_line(error) from None


def construct_yaml(root: yaml.Node | None) -> Any:
    try:
        return None if root is None else _Constructor().construct_document(root)
    except yaml.YAMLError as error:
        raise _one_line(error) from None


def _one_line(error: yaml.YAMLError) -> ValueError:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return ValueError(f"line {error.problem_mark.line + 1} is not YAML ({error.problem})")
    return ValueError(f"it is not YAML ({str(error).splitlines()[0]})")


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    levels: int = 0


def _check_size(events: Any, max_values: int) -> None:
    """Adds up what the aliases would expand to, and expands none."""
    anchors: dict[str | None, _Size] = {}
    opened: list[tuple[str | None, _Size]] = [(None, _Size(0))]
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, _Size(levels=1)))
        elif isinstance(event, yaml.NodeEvent | yaml.CollectionEndEvent):
            if isinstance(event, yaml.CollectionEndEvent):
                anchor, size = opened.pop()
            elif isinstance(event, yaml.ScalarEvent):
                anchor, size = event.anchor, _Size(1, len(event.value))
            elif event.anchor in anchors:
                anchor, size = None, anchors[event.anchor]
            else:
                raise ValueError(f"the alias *{event.anchor} names no value that ends before it")
            anchors[anchor], parent = size, opened[-1][1]
            parent.values += size.values
            parent.characters += size.characters
            parent.levels = max(parent.levels, size.levels + (len(opened) > 1))
        inner = opened[-1][1]
        if inner.values > max_values or inner.characters > MAX_CHARACTERS:
            raise ValueError(
                f"with any aliases expanded, it holds over {max_values:,} values "
                f"or {MAX_CHARACTERS >> 20} MB of text"
            )
        if max(inner.levels, len(opened) - 1) > MAX_LEVELS:
            raise ValueError(f"it is nested over {MAX_LEVELS} levels deep")


class _Constructor(SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(TAG)
        if isinstance(node, yaml.ScalarNode) and kind in ("timestamp", "value"):
            return node.value  # a date, or a lone =, stays text
        where = f"line {node.start_mark.line + 1}"
        if kind not in ("map", "seq", "str", "null", "bool", "int", "float"):
            raise ValueError(f"{where} has the tag {kind}, which is not plain data")
        if kind in ("int", "float") and OCTAL_OR_BASE_60.fullmatch(str(node.value)):
            raise ValueError(
                f"{where} has {node.value[:20]}, which YAML reads in base 8 or 60. "
                "Write a plain number, or put it in quotes"
            )
        try:
            return super().construct_object(node, deep)
        except (LookupError, TypeError):
            raise ValueError(f"{where} has a value that is no {kind}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        pairs = node.value if isinstance(node, yaml.MappingNode) else []  # a tag may be wrong
        for key, _ in pairs:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{TAG}merge":
                if (name := self.construct_object(key)) in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"line {line} gives the key {key.value[:40]!r} a second time")
                seen.add(name)
        # Merging rewrites a node, whose keys would then seem repeated where an alias meets it.
        return super().construct_mapping(_copy(node), deep)


def _copy(node: Any) -> Any:
    """Copies a mapping node, and the mappings that it merges with `<<`."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_copy, node.value)), node.start_mark)
    if not isinstance(node, yaml.MappingNode):
        return node
    pairs = [
        (key, _copy(value) if key.tag == f"{TAG}merge" else value) for key, value in node.value
    ]
    return yaml.MappingNode(node.tag, pairs, node.start_mark)
