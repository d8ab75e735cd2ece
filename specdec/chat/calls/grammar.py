"""Writes the rules that hold a call to its syntax and its schema, in llguidance's Lark."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from specdec.chat.calls.literals import Json, Literals, write_json
from specdec.chat.calls.schemas import Schema
from specdec.chat.calls.syntax import Syntax
from specdec.chat.calls.tags import Tags
from specdec.chat.lark import ANY_TEXT, Lark, either
from specdec.errors import SpecdecError

DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
HOST = r"[A-Za-z0-9][A-Za-z0-9-]*(\.[A-Za-z0-9][A-Za-z0-9-]*)*"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
# For strings that are not written as JSON. Any other format is only a note.
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": r"P([0-9]+[YMWD])*(T([0-9]+[HMS])+|[0-9]+[YMWD])",
    "email": f"[A-Za-z0-9._%+-]+@{HOST}",
    "hostname": HOST,
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": "[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
FREE_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
MAX_ITEMS = 1000  # that minItems or maxItems may ask of a list that is not written as JSON


class CallRules:
    """Each method adds rules to `lark`, and returns the expression that stands for them."""

    def __init__(self, lark: Lark, syntax: Syntax) -> None:
        self._lark, self._syntax = lark, syntax
        self._known: dict[tuple[int, str], str] = {}  # Gemma's rules, by root and node

    def blocks(self, tools: Mapping[str, Schema], is_parallel: bool, skip: str = "") -> str:
        """One call of the tools or more. `skip` is the start of the markup, if that is written."""
        syntax, text = self._syntax, self._lark.text
        block_start, block_end = syntax.block_ends

        def block(skip: str) -> str:
            call_skip = "" if block_start else skip
            calls = either(self._call(name, schema, call_skip) for name, schema in tools.items())
            calls = self._lark.rule(calls)
            if is_parallel and syntax.between_calls is not None:
                calls = f"{calls} ({text(syntax.between_calls)} {calls})*"
            return self._lark.rule(
                f"{text(block_start.removeprefix(skip))} {calls} {text(block_end)}"
            )

        if is_parallel and syntax.between_blocks is not None:
            return f"{block(skip)} ({text(syntax.between_blocks)} {block('')})*"
        return block(skip)

    def _call(self, name: str, schema: Schema, skip: str) -> str:
        lark, style = self._lark, self._syntax.arguments
        before, after = self._syntax.call_ends
        before = lark.form(before.removeprefix(skip), name=name)
        if isinstance(style, Tags):
            arguments = self._tags(schema, style)
        elif isinstance(style, Literals):
            arguments = self._literals(schema, style)
        else:
            arguments = lark.json(schema.node)
            if isinstance(style, Json) and style.key:
                before = lark.plain(f'{{"name": {write_json(name)}, "{style.key}": ')
                after = "}"
        return f"{before} {arguments} {lark.text(after)}"

    def _tags(self, schema: Schema, tags: Tags) -> str:
        lark = self._lark

        def value(branch: Schema) -> str:
            if branch.constants:
                texts = (v if isinstance(v, str) else write_json(v) for v in branch.constants)
                return f"{either(map(lark.plain, texts))} {lark.text(tags.closing)}"
            if branch.type in ("string", None):
                return lark.until(tags.closing, _string_limits(branch))
            return f"{self._json(branch)} {lark.text(tags.closing)}"

        def argument(key: str | None, schema: Schema) -> str:
            opening = lark.form(tags.opening, **({} if key is None else {"key": key}))
            return f"{opening} {either(map(value, schema.branches()))} {lark.text(tags.gap)}"

        return either(self._members(branch, argument, "") for branch in schema.branches())

    def _literals(self, schema: Schema, style: Literals) -> str:
        """Python's values are written as JSON, and Gemma's keys in the order of the alphabet."""

        def pair(key: str | None, schema: Schema) -> str:
            value = self._gemma_value(schema, style) if style.quote else self._json(schema)
            written = FREE_KEY if key is None else self._lark.plain(key)
            return f"{written} {self._lark.plain(style.equals)} {value}"

        is_sorted = bool(style.quote)
        return either(self._members(b, pair, style.comma, is_sorted) for b in schema.branches())

    def _gemma_value(self, schema: Schema, style: Literals) -> str:
        lark, quote = self._lark, style.quote or ""

        def value(branch: Schema) -> str:
            if branch.constants:
                return either(lark.text(style.write_value(v)) for v in branch.constants)
            if branch.type is None:
                return either(value(branch.child({"type": name})) for name in ALL_TYPES)
            if branch.type == "string":
                return f"{lark.text(quote)} {lark.until(quote, _string_limits(branch))}"
            if branch.type == "object":
                return f'"{{" {self._literals(branch, style)} "}}"'
            if branch.type == "array":
                return f'"[" {self._gemma_items(branch, style)} "]"'
            return self._json(branch)

        key = id(schema.root), json.dumps(schema.node)
        if key not in self._known:  # the name comes first, since a schema may refer to itself
            self._known[key] = lark.new_name()
            lark.rule(either(map(value, schema.branches())), self._known[key])
        return self._known[key]

    def _gemma_items(self, schema: Schema, style: Literals) -> str:
        if leading := schema.get("prefixItems", []):
            return ' "," '.join(self._gemma_value(schema.child(node), style) for node in leading)
        item = self._gemma_value(schema.child(schema.get("items")), style)
        minimum, maximum = schema.get("minItems", 0), schema.get("maxItems", -1)
        if max(minimum, maximum) > MAX_ITEMS:
            raise SpecdecError(f"A tool's list is bounded past {MAX_ITEMS} items. Lower the bound.")
        if maximum == 0:
            return ""
        more = f"{{{max(minimum - 1, 0)},{maximum - 1 if maximum > 0 else ''}}}"
        items = item if maximum == 1 else f'{item} ("," {item}){more}'
        return items if minimum else f"({items})?"

    def _members(
        self,
        schema: Schema,
        member: Callable[[str | None, Schema], str],
        comma: str,
        is_sorted: bool = False,
    ) -> str:
        """An object's properties in order, or any members if it names none."""
        lark, properties = self._lark, schema.properties
        comma = lark.plain(comma)
        if not properties:
            if schema.get("additionalProperties") is False:
                return '""'
            free = lark.rule(member(None, schema.child(schema.get("additionalProperties"))))
            return f"({free} ({comma} {free})*)?"
        # From the last property back: the rest as the first member, and after another one.
        as_first = after_one = '""'
        for key in reversed(sorted(properties, key=str.lower) if is_sorted else list(properties)):
            present = lark.rule(f"{member(key, properties[key])} {after_one}")
            if key in schema.get("required", []):
                as_first, after_one = present, lark.rule(f"{comma} {present}")
            else:
                as_first = lark.rule(f"{present} | {as_first}")
                after_one = lark.rule(f"{comma} {present} | {after_one}")
        return as_first

    def _json(self, schema: Schema) -> str:
        """A part of a schema, with what its references and its options need from the whole."""
        root = schema.child(schema.root)
        shared = {key: root.get(key) for key in ("$defs", "definitions", "x-guidance")}
        node: Any = schema.node if isinstance(schema.node, dict) else {}
        return self._lark.json({key: value for key, value in shared.items() if value} | node)


def _string_limits(schema: Schema) -> Iterable[str]:
    """Patterns that a string must all match."""
    minimum, maximum = schema.get("minLength", 0), schema.get("maxLength")
    if minimum or maximum is not None:
        yield f"/(?s:.{{{minimum},{'' if maximum is None else maximum}}})/"
    if known := FORMATS.get(schema.get("format", "")):
        yield f"/{known}/"
    if pattern := schema.get("pattern", ""):  # which may match anywhere, unless it is anchored
        start = "" if pattern.startswith("^") else ANY_TEXT
        end = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else ANY_TEXT
        body = pattern.removeprefix("^") if end else pattern.removeprefix("^")[:-1]
        yield f"({start} /{regex_to_lark(f'(?:{body})')}/ {end})"
