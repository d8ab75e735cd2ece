"""Arguments whose syntax shows their types: JSON, Python's literals and Gemma's.

Each reader returns a value and the place after it, and raises ValueError unless it is sure.
"""

import ast
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import regex

Arguments = dict[str, Any]
Read = tuple[Any, int]

PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
AFTER_STRING = r"(?=\s*[,:)\]}])"
PYTHON_STRING = regex.compile(rf"""(?s)(['"])((?:\\.|[^\\])*?)\1{AFTER_STRING}""")
SPACE = regex.compile(r"\s*")


def read_json(text: str, at: int) -> Read:
    return _DECODER.raw_decode(text, skip_space(text, at))


def parse_json(text: str) -> Any:
    return _DECODER.decode(text)


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def skip_space(text: str, at: int) -> int:
    return at + len(SPACE.match(text, at)[0])


def unique(pairs: list[tuple[str, Any]]) -> Arguments:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a key comes twice")
    return values


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"JSON has no {text}")
    return number


# `strict=False` takes a bare line break in a string, which can mean only one thing.
_DECODER = json.JSONDecoder(
    object_pairs_hook=unique, parse_float=_finite, parse_constant=_finite, strict=False
)


@dataclass(frozen=True)
class Json:
    """The arguments are a JSON object. With `key`, the call is one too, as in
    `{"name": "tide", "arguments": {"port": "Brest"}}`."""

    key: str | None = None

    def write(self, arguments: Arguments) -> str:
        return write_json(arguments)

    def read_call(self, text: str, at: int) -> tuple[Any, Any, int]:
        """The name, the arguments and the end. A key that would be lost makes it no call."""
        call, end = read_json(text, at)
        if not isinstance(call, dict):
            raise ValueError("a call is an object")
        keys = call.keys() - {"name", "id", "type"}
        if keys not in (set(), {"arguments"}, {"parameters"}):
            raise ValueError("the call has other keys")
        arguments = call[keys.pop()] if keys else {}
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
        return call.get("name"), arguments, end


@dataclass(frozen=True)
class Literals:
    """Pairs with bare keys: Python's `port='Brest'`, or with a `quote` Gemma's
    `port:<|"|>Brest<|"|>`, whose strings have no escapes."""

    quote: str | None = None

    @property
    def equals(self) -> str:
        return ":" if self.quote else "="

    @property
    def comma(self) -> str:
        return "," if self.quote else ", "

    def write(self, arguments: Arguments) -> str:
        pairs = (f"{key}{self.equals}{self.write_value(value)}" for key, value in arguments.items())
        return self.comma.join(pairs)

    def read(self, text: str, at: int) -> Read:
        """Stops before the closing bracket."""
        pairs, end = self._items(text, at, lambda at: self._pair(text, at, self.equals))
        return unique(pairs), end

    def write_value(self, value: Any) -> str:
        if self.quote is None:
            return repr(value)
        if isinstance(value, dict):
            return "{" + self.write(value) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write_value, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else write_json(value)

    def read_value(self, text: str, at: int) -> Read:
        at = skip_space(text, at)
        if string := self._string(text, at):
            return string
        if text.startswith("[", at):
            items, end = self._items(text, at + 1, lambda at: self.read_value(text, at))
            return items, _after("]", text, end)
        if text.startswith("{", at):
            pairs, end = self._items(text, at + 1, lambda at: self._pair(text, at, ":"))
            return unique(pairs), _after("}", text, end)
        for word, constant in PYTHON_CONSTANTS.items():
            if text.startswith(word, at):
                return constant, at + len(word)
        return read_json(text, at)

    def _items(self, text: str, at: int, read_item: Callable[[int], Read]) -> Read:
        items = []
        while not text.startswith((")", "]", "}"), at := skip_space(text, at)):
            item, at = read_item(at)
            items.append(item)
            if not text.startswith((")", "]", "}"), skip_space(text, at)):
                at = _after(",", text, at)
        return items, at

    def _pair(self, text: str, at: int, equals: str) -> Read:
        if string := self._string(text, at):
            key, at = string
        elif bare := regex.match(r"""[^=:,'"<>()\[\]{}]+""", text, pos=at):
            key, at = bare[0].rstrip(), bare.end()
        else:
            raise ValueError("a key is missing")
        value, end = self.read_value(text, _after(equals, text, at))
        return (key, value), end

    def _string(self, text: str, at: int) -> tuple[str, int] | None:
        """Some templates escape nothing, so only a quote before a separator ends a string."""
        if self.quote and text.startswith(self.quote, at):
            quote = regex.escape(self.quote)
            match = regex.match(f"(?s)({quote})(.*?){quote}{AFTER_STRING}", text, pos=at)
        elif text.startswith(("'", '"'), at):
            match = PYTHON_STRING.match(text, at)
        else:
            return None
        if match is None or regex.search(rf"\w{self.equals}{regex.escape(match[1])}", match[2]):
            raise ValueError("a string is left open")
        return match[2] if match[1] == self.quote else _unescape(match[2]), match.end()


def _after(sign: str, text: str, at: int) -> int:
    if not text.startswith(sign, at := skip_space(text, at)):
        raise ValueError(f"{sign} is missing")
    return at + 1


def _unescape(body: str) -> str:
    """As Python does, and JSON for a slash or a pair of surrogates."""

    def character(escape: Any) -> str:
        return "/" if escape[0] == r"\/" else str(ast.literal_eval(f'"{escape[0]}"'))

    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape keeps its backslash
            text = regex.sub(
                r"(?s)\\(x\w\w|u\w{4}|U\w{8}|N\{[\w -]+\}|[0-7]{1,3}|.)", character, body
            )
    except SyntaxError as error:
        raise ValueError("an escape is broken") from error
    return str(text.encode("utf-16", "surrogatepass").decode("utf-16"))
