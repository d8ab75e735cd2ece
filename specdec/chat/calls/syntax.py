"""Writes and reads calls in a model's syntax.

transformers' response templates and mlx-lm's parsers end a value at the first closing tag, and
mend or drop what does not fit. Here a call is read exactly, or is no call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import regex

from specdec.chat import forms
from specdec.chat.calls.literals import Arguments, Json, Literals, read_json, write_json
from specdec.chat.calls.schemas import Schema
from specdec.chat.calls.tags import Surroundings, Tags


class Call(NamedTuple):
    name: str
    arguments: Arguments


@dataclass(frozen=True)
class Syntax:
    """A reply has blocks, a block has calls, and a call has arguments. The text is in forms."""

    block: str  # around {calls}
    call: str  # around {arguments}
    arguments: Json | Literals | Tags
    between_calls: str | None = None  # None if each call has a block to itself
    between_blocks: str | None = None  # None if a reply has one block
    call_id: str | None = None  # if the template needs ids in a form of its own

    @property
    def block_ends(self) -> list[str]:
        return self.block.split("{calls}")

    @property
    def call_ends(self) -> list[str]:
        return self.call.split("{arguments}")

    @property
    def opening(self) -> str:
        return self.block_ends[0] + self.call_ends[0]

    @property
    def marker(self) -> str:
        """What sets a call off from the text before it. Without one, a call is the whole answer."""
        return forms.first_tag(self.opening)

    @property
    def markup(self) -> list[str]:
        return [self.block, self.call, self.arguments.write({"key": ""})]

    def write(self, calls: Sequence[Call]) -> str:
        before, after = self.block_ends
        texts = [self._write_call(call, index) for index, call in enumerate(calls)]
        if self.between_calls is not None:
            return before + self.between_calls.join(texts) + after
        return (self.between_blocks or "").join(before + text + after for text in texts)

    @cached_property
    def head(self) -> Any:
        """Matches enough of a block to tell it from a mention of its marker."""
        if isinstance(self.arguments, Tags):
            end = forms.pattern(self.call_ends[1] or self.block_ends[1])
            rest = rf"{self.arguments.next_opener.pattern}|\s*+{end}"
        elif isinstance(self.arguments, Literals):
            rest = ""
        elif self.arguments.key:
            rest = r'\s*+\{\s*+"(name|arguments|parameters|id|type)"'
        else:
            rest = r"\s*+\{"
        block_start, call_start = map(forms.pattern, (self.block_ends[0], self.call_ends[0]))
        space = r"\n*+" if self.call.startswith("{name}") else r"\s*+" if block_start else ""
        return regex.compile(f"{block_start}{space}{call_start}(?:{rest})")

    def read(
        self, text: str, at: int, tools: Mapping[str, Schema], is_whole: bool
    ) -> tuple[list[Call], int]:
        """The calls of the block at `at`, and its end. Raises ValueError if any is in doubt.

        Args:
            is_whole: the model ended the text itself, so that may stand for the block's end.
        """
        before, after = self.block_ends
        calls, at = [], _expect(before, text, at).end()
        while True:
            call, at = self._read_call(text, at, tools)
            calls.append(call)
            if end := _match(after, text, at):
                return calls, end.end()
            if is_whole and not text[at:].strip():
                return calls, len(text)
            if self.between_calls is None:
                raise ValueError("the block is left open")
            at = _expect(self.between_calls, text, at).end()

    def _write_call(self, call: Call, index: int) -> str:
        if isinstance(self.arguments, Json) and self.arguments.key:
            return write_json({"name": call.name, self.arguments.key: call.arguments})
        before, after = self.call_ends
        before = forms.fill(before, name=call.name, index=index, id=f"{index:09}")
        return before + self.arguments.write(call.arguments) + after

    def _read_call(self, text: str, at: int, tools: Mapping[str, Schema]) -> tuple[Call, int]:
        before, after = self.call_ends
        opening = _expect(before, text, at)
        name, at = opening.groupdict().get("name"), opening.end()
        if isinstance(self.arguments, Tags):
            schema = tools.get(name, Schema.of({}))
            arguments, at = self.arguments.read(text, at, schema, self._surroundings)
        elif isinstance(self.arguments, Literals):
            arguments, at = self.arguments.read(text, at)
        elif self.arguments.key:
            name, arguments, at = self.arguments.read_call(text, at)
        else:
            arguments, at = read_json(text, at)
        if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
            raise ValueError("it is no call of a tool that was offered")
        return Call(name, arguments), _expect(after, text, at).end()

    @cached_property
    def _surroundings(self) -> Surroundings:
        start = self.opening if self.between_calls is None else self.call_ends[0]
        call_end, block_end = self.call_ends[1].strip(), self.block_ends[1].strip()
        if call_end:
            follows = [block_end] if self.between_calls is None else [block_end, start]
            options = "|".join(rf"\s*+{forms.pattern(form)}" for form in follows)
            end = rf"\s*+{forms.pattern(call_end)}(?:{options}|\s*+\Z)"
        else:
            end = rf"\s*+{forms.pattern(block_end)}|\s*+\Z"
        return Surroundings(regex.compile(forms.pattern(start)), regex.compile(end))


def _match(form: str, text: str, at: int) -> Any:
    return regex.match(rf"\s*+{forms.pattern(form.strip())}", text, pos=at)


def _expect(form: str, text: str, at: int) -> Any:
    if match := _match(form, text, at):
        return match
    raise ValueError(f"{form} is missing")
