"""Arguments between tags, as in Qwen3.5's `<parameter=port>`. Such a value has no quotes and no
escapes, so only its schema gives its type, and only what follows shows where it ends."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import regex

from specdec.chat import forms
from specdec.chat.calls.literals import Arguments, Literals, parse_json, write_json
from specdec.chat.calls.schemas import TYPE_NAMES, Schema


class Surroundings(NamedTuple):
    """Patterns of the call that the arguments are in."""

    call_start: Any  # up to a call's first argument
    call_end: Any  # from its last one


@dataclass(frozen=True)
class Tags:
    opening: str  # a form with {key}, and the whitespace before the value
    closing: str  # with the whitespace after the value
    gap: str = ""  # after each argument
    takes_cdata: bool = False

    def write(self, arguments: Arguments) -> str:
        return "".join(
            forms.fill(self.opening, key=key, type=TYPE_NAMES[type(value)])
            + (value if isinstance(value, str) else write_json(value))
            + self.closing
            + self.gap
            for key, value in arguments.items()
        )

    def read(self, text: str, at: int, schema: Schema, call: Surroundings) -> tuple[Arguments, int]:
        """An opening tag inside a value may start a quoted example, whose closing tag is text
        too, or may be a mere mention. Both readings are tried, and must not disagree."""
        readings = []
        for takes_mentions in (False, True):
            with suppress(ValueError):
                reader = _Reader(self, text, schema, call, takes_mentions)
                readings.append(reader.arguments(at))
        if not readings or readings[0] != readings[-1]:
            raise ValueError("the tags do not show where each value ends")
        return readings[0]

    @cached_property
    def opener(self) -> Any:
        return regex.compile(forms.pattern(self.opening.rstrip()))

    @cached_property
    def next_opener(self) -> Any:
        return regex.compile(rf"\s*+{self.opener.pattern}")

    @cached_property
    def any_tag(self) -> Any:
        return regex.compile(f"{self.opener.pattern}|{forms.pattern(self.closing.lstrip())}")


class _Reader:
    """One reading of one call."""

    def __init__(
        self, tags: Tags, text: str, schema: Schema, call: Surroundings, takes_mentions: bool
    ) -> None:
        self._tags, self._text, self._schema, self._call = tags, text, schema, call
        self._takes_mentions = takes_mentions
        self._declared = schema.properties.keys()
        self._seen: set[str] = set()

    def arguments(self, at: int) -> tuple[Arguments, int]:
        arguments = {}
        while not self._call.call_end.match(self._text, at):
            opener = self._tags.next_opener.match(self._text, at)
            if opener is None or (key := opener["key"]) in self._seen:
                raise ValueError("an argument is missing, or comes twice")
            is_closed = self._schema.get("additionalProperties") is False
            if (is_closed or self._takes_mentions) and not self._is_expected(key):
                raise ValueError("an unknown argument may be part of the value before it")
            self._seen.add(key)
            text, at = self._value(opener.end())
            is_string = opener.groupdict().get("type") == "string"
            arguments[key] = _typed(text, self._schema.argument(key), is_string)
        return arguments, at

    def _value(self, start: int) -> tuple[str, int]:
        tags, text = self._tags, self._text
        if tags.takes_cdata:
            cdata = rf"(?s)\s*<!\[CDATA\[(.*?)\]\]>\s*{forms.pattern(tags.closing)}"
            if match := regex.match(cdata, text, pos=start):
                return match[1].replace("]]]]><![CDATA[>", "]]>"), match.end()
        closer = self._closer(start)
        space_before = tags.opening.removeprefix(tags.opening.rstrip())
        space_after = tags.closing.removesuffix(tags.closing.lstrip())
        value = text[start : closer.start()].removeprefix(space_before).removesuffix(space_after)
        return value, closer.end()

    def _closer(self, start: int) -> Any:
        text, depth = self._text, 0
        last_end, is_in_example = start, False
        for tag in self._tags.any_tag.finditer(text, start):
            between = text[last_end : tag.start()]
            if tag["key"] is not None:
                call_starts = self._call.call_start.finditer(between)
                follows_start = any(not between[match.end() :].strip() for match in call_starts)
                is_in_example = follows_start or (is_in_example and not between.strip())
                depth += is_in_example or self._is_opening(tag)
            elif depth:
                depth -= 1
            elif self._ends_value(tag.end()):
                return tag
            last_end = tag.end()
        raise ValueError("a value is left open")

    def _is_opening(self, tag: Any) -> bool:
        """If it is, and nothing closes it, the model has left the value before it open."""
        has_lines = self._tags.gap == "\n" and self._tags.closing.startswith("\n")
        starts_line = not has_lines or self._text[tag.start() - 1] == "\n"
        if not self._takes_mentions:
            return starts_line
        ends_line = self._text.startswith("\n", tag.end())
        return (starts_line or ends_line) and self._is_expected(tag["key"])

    def _is_expected(self, key: str) -> bool:
        return key not in self._seen and (key in self._declared or not self._declared)

    def _ends_value(self, at: int) -> bool:
        """The call's end is only text if another such end follows before the next call."""
        tags, text, call = self._tags, self._text, self._call
        if tags.next_opener.match(text, at):
            return True
        if not call.call_end.match(text, at):
            return False
        next_call = call.call_start.search(text, at)
        later = tags.any_tag.finditer(text, at, next_call.start() if next_call else len(text))
        closers = (tag.end() for tag in later if tag["key"] is None)
        return not any(call.call_end.match(text, end) for end in closers)


def _typed(text: str, schema: Schema, is_string: bool) -> Any:
    """Text that fits no other type of its schema stays text, as the model wrote it."""
    listed = (value for branch in schema.branches() for value in branch.constants or ())
    if text in listed or (is_string and schema.allows(text)):
        return text
    parsers: list[Callable[[str], Any]] = [parse_json, _parse_python]
    for parse in parsers:
        with suppress(ValueError, RecursionError):
            value = parse(text)
            is_padded_string = text != text.strip() and schema.allows(text)
            if not isinstance(value, str) and schema.allows(value) and not is_padded_string:
                return value
    return text


def _parse_python(text: str) -> Any:
    """Many templates print a value as Python does: True, None, ['a']."""
    value, end = Literals().read_value(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value
