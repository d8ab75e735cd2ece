"""Finds the markup that a model speaks, from its vocabulary and from what its template writes."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from specdec.chat import channels as known_channels
from specdec.chat.calls.families import FAMILIES
from specdec.chat.calls.literals import write_json
from specdec.chat.calls.schemas import Schema
from specdec.chat.calls.syntax import Call, Syntax
from specdec.chat.channels import Channels
from specdec.chat.template import Message, template_source, try_render

TAG = re.compile(r"<[^<>\s]{1,80}>|\[[^\[\]\s]{1,80}\]")

PROBE = Call("probe_tool", {"probe_key": "probe_value"})
PROBE_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
PROBE_FUNCTION = {"name": PROBE.name, "description": "A tool.", "parameters": PROBE_SCHEMA}
PROBE_TOOLS = {"tools": [{"type": "function", "function": PROBE_FUNCTION}]}


@dataclass(frozen=True)
class Dialect:
    channels: Channels | None  # None if it does not reason
    syntaxes: tuple[Syntax, ...]  # the forms of its calls, with the template's own first
    takes_objects: bool  # whether its template wants a call's arguments parsed, or as JSON text
    marker_ids: dict[str, int]  # the tags of that markup that are one token each


# By tokenizer, and then by template.
_dialects: WeakKeyDictionary[Any, dict[str | None, Dialect]] = WeakKeyDictionary()


def dialect_of(tokenizer: Any) -> Dialect:
    source = template_source(tokenizer, PROBE_TOOLS)
    known = _dialects.setdefault(tokenizer, {})
    if source not in known:
        known[source] = _find_dialect(tokenizer, source or "")
    return known[source]


def probe_chat(arguments: object, ids: tuple[str, ...] = ("000000000",)) -> list[Message]:
    """A question, a call for each id, and their results."""
    function = {"name": PROBE.name, "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return [
        {"role": "user", "content": "probe_question"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": "1", "tool_call_id": id, "name": PROBE.name} for id in ids),
    ]


def _find_dialect(tokenizer: Any, source: str) -> Dialect:
    added: dict[str, int] = tokenizer.get_added_vocab()
    channels = _find_channels(tokenizer, source)
    written = try_render(tokenizer, probe_chat(PROBE.arguments), PROBE_TOOLS)
    as_text = try_render(tokenizer, probe_chat(write_json(PROBE.arguments)), PROBE_TOOLS)
    is_garbled = "probe_value" not in written or repr(PROBE.arguments) in written
    takes_objects = not (is_garbled and "probe_value" in as_text)

    reply = (written if takes_objects else as_text).rpartition("probe_question")[2]
    syntaxes = _find_syntaxes(tokenizer, source, reply, channels)
    markup = [form for syntax in syntaxes for form in syntax.markup]
    markup += channels.markup if channels else []
    tags = {tag for form in markup for tag in TAG.findall(form)}
    # Grammars see these as tokens. They would let a model spell any other marker in pieces.
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    tokens = (tag for tag in tags & added.keys() if tag in special or tag.startswith("<"))
    return Dialect(channels, syntaxes, takes_objects, {tag: added[tag] for tag in tokens})


def _find_channels(tokenizer: Any, source: str) -> Channels | None:
    added = tokenizer.get_added_vocab()
    for channels in known_channels.KNOWN:
        tags = TAG.findall(channels.reasoning_start + channels.reasoning_end)
        is_known_to_mlx_lm = channels.reasoning_start == tokenizer.think_start
        if is_known_to_mlx_lm or all(tag in added or tag in source for tag in tags):
            return channels
    return None


def _find_syntaxes(
    tokenizer: Any, source: str, reply: str, channels: Channels | None
) -> tuple[Syntax, ...]:
    """The family that reads back the call in `reply`. Some templates write no calls at all, and
    then other signs decide."""
    if channels == known_channels.HARMONY:  # its template's order of words is not the model's
        return tuple(FAMILIES["harmony"])

    def fit(syntax: Syntax) -> tuple[bool, bool]:
        return _reads_probe(syntax, reply), syntax.write([PROBE]) in reply

    # Llama's bare JSON is also inside other families' calls, so it needs Llama's headers.
    names = (name for name in FAMILIES if name != "llama" or "<|start_header_id|>" in source)
    name = next((name for name in names if any(fit(s)[0] for s in FAMILIES[name])), "")
    name = name or getattr(tokenizer.tool_parser, "__module__", "").rpartition(".")[2]
    if not name and "<tool_call>" in source and "probe_value" not in reply:
        name = "json_tools"
    return tuple(sorted(FAMILIES.get(name, []), key=fit, reverse=True))


def _reads_probe(syntax: Syntax, reply: str) -> bool:
    if head := syntax.head.search(reply):
        with suppress(ValueError):
            tools = {PROBE.name: Schema.of(PROBE_SCHEMA)}
            return syntax.read(reply, head.start(), tools, is_whole=False)[0] == [PROBE]
    return False
