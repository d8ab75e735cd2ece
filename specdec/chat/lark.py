"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from specdec.chat import forms

ANY_TEXT = "/(?s:.*)/"  # it takes only plain tokens


class Lark:
    """Each method returns an expression, and keeps any rule that it needs.

    Args:
        special: the id of each token that llguidance matches by its id, and never as text.
        prepare: turns a JSON schema into the text that llguidance compiles.
    """

    def __init__(self, special: Mapping[str, int], prepare: Callable[[Any], str]) -> None:
        self._special, self._prepare = special, prepare
        self._rules: list[str] = []
        self._names: dict[str, str] = {}  # by body, so that each is compiled once
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def rule(self, body: str, name: str | None = None) -> str:
        if name is None and body in self._names:
            return self._names[body]
        name = self._names[body] = name or self.new_name()
        self._rules.append(f"{name}: {body}")
        return name

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {self._prepare(schema)}")

    def plain(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def text(self, markup: str) -> str:
        """The text as a rule, with its markers as their tokens."""
        parts = self._split(markup)
        pieces = (f"<[{self._special[p]}]>" if p in self._special else self.plain(p) for p in parts)
        return " ".join(pieces) or '""'

    def opening(self, markup: str) -> str:
        """As `text`, but it wins over any free text that could have begun at the same place."""
        return self.text(markup) if self.ids_in(markup) else self._lazy(self.plain(markup))

    def form(self, form: str, **values: str) -> str:
        """A field that has no value is free."""
        parts = forms.FIELD.split(forms.fill(form, **values))
        return " ".join(
            f"/{forms.FIELD_PATTERNS[part]}/" if number % 2 else self.text(part)
            for number, part in enumerate(parts)
        )

    def until(self, markup: str, limits: Iterable[str] = ()) -> str:
        """A value that matches all the `limits`, and then `markup`, which the value never has."""
        first, *rest = self._split(markup)
        never = f"~({ANY_TEXT} {self.plain(markup)} {ANY_TEXT})"
        value = " & ".join([ANY_TEXT, *limits, never])
        if first in self._special:
            return f"{self.terminal(value)} {self.text(markup)}"
        return f"{self.terminal(f'({value}) {self.plain(first)}')} {self.text(''.join(rest))}"

    def free_text(self, without: Iterable[int]) -> str:
        """Any text and any special tokens, but for those."""
        ids = sorted(set(self._special.values()) - set(without))
        text = self.terminal(ANY_TEXT)
        if not ids:
            return text
        return self.rule(f"{text} (<[{','.join(map(str, ids))}]> {text})*")

    def free_text_to(self, markup: str, without: Iterable[int]) -> str:
        """Free text up to the first `markup`, and that too."""
        first, *rest = self._split(markup)
        if first in self._special:
            return f"{self.free_text([*without, self._special[first]])} {self.text(markup)}"
        name = self._lazy(f"{ANY_TEXT} {self.plain(first)}")
        ids = sorted(set(self._special.values()) - set(without))
        earlier = f"({self.terminal(ANY_TEXT)} <[{','.join(map(str, ids))}]>)*" if ids else ""
        return f"{earlier} {name} {self.text(''.join(rest))}"

    def ids_in(self, markup: str) -> list[int]:
        return [self._special[part] for part in self._split(markup) if part in self._special]

    def terminal(self, body: str) -> str:
        if f"terminal {body}" not in self._names:
            name = self._names[f"terminal {body}"] = self.new_name().upper()
            self._rules.append(f"{name}: {body}")
        return self._names[f"terminal {body}"]

    def _lazy(self, body: str) -> str:
        """Ends at its first match, whatever else could go on."""
        name = self.new_name()
        self._rules.append(f"{name}[lazy]: {body}")
        return name

    def _split(self, markup: str) -> list[str]:
        """Into special tokens and the text between them."""
        markers = sorted((m for m in self._special if m in markup), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", markup) if markers else [markup]
        return [part for part in parts if part]


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
