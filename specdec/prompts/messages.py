"""A row's chat and tools, from any data set's spelling into that of chat templates."""

import json
from typing import Any

from specdec.chat.images import IMAGES_KEY, Image, read_content
from specdec.chat.template import Message
from specdec.errors import SpecdecError
from specdec.prompts.rows import Columns, plain_name

ROLES = {  # ShareGPT's names
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
    "human": "user",
}
DETAILS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")


def read_message(
    message: dict[str, Any], where: str, columns: Columns, spare: list[Image]
) -> Message:
    """`spare` is the row's images that no message has yet taken."""
    fields = columns.fields_of(message)
    role, content = _take(fields, "role", "from"), _take(fields, "content", "value")
    calls = _take(fields, "tool_calls", "function_call")
    if plain_name(role) == "function_call":
        calls, content = content, None
    try:
        parts = (
            ("", []) if calls and content is None else read_content(content, spare, columns.folder)
        )
    except SpecdecError as error:
        raise SpecdecError(f"{where}: {error}") from error
    if not isinstance(role, str) or parts is None:
        raise SpecdecError(f'{where} has a message that is not text. Give "role" and "content".')
    found: Message = {"role": ROLES.get(plain_name(role), plain_name(role)), "content": parts[0]}
    if parts[1]:
        found[IMAGES_KEY] = parts[1]
    if calls := read_functions(calls, "a tool call", where):
        found["tool_calls"] = calls
    found |= {name: value for name in DETAILS if (value := fields.pop(name, None))}
    columns.note_unread(fields, "a message's ")
    return found


def read_history(history: object, where: str, columns: Columns) -> list[Message]:
    """Alpaca's pairs of a question and its answer, or messages."""
    items = parsed(history) or []
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return [read_message(item, where, columns, []) for item in items]
    if not (isinstance(items, list) and all(map(_is_pair, items))):
        raise SpecdecError(
            f"{where} has a 'history' that is no list of [question, answer] pairs. "
            "Make it one, or give data.ignore=history."
        )
    return [
        {"role": role, "content": text}
        for pair in items
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def read_functions(value: object, kind: str, where: str) -> list[dict[str, Any]]:
    """Tools or their calls. ShareGPT has them as JSON text, and without OpenAI's wrapping."""
    value = parsed(value) or []
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise SpecdecError(f"{where} has {kind} that is no JSON object. Write it as one.")
    return [
        item if item.keys() & {"function", "type"} else {"type": "function", "function": item}
        for item in items
    ]


def parsed(value: object) -> Any:
    """Tables keep nested values as JSON text."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _take(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _is_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and all(isinstance(x, str) for x in item)
