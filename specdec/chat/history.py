"""Fits a chat to what its template can write, and finds what it would still leave out.

Each repair is tried on a small chat of its own, and is made only if the template needs it.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from specdec.chat import forms
from specdec.chat.calls.literals import parse_json, write_json
from specdec.chat.calls.syntax import Call
from specdec.chat.dialect import PROBE, PROBE_TOOLS, Dialect, dialect_of, probe_chat
from specdec.chat.images import IMAGES_KEY
from specdec.chat.template import Message, Variables, template_source, try_render

Chat = list[Message]
Repair = Callable[[Chat], Chat]

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates take


def fit_arguments(tokenizer: Any, chat: Chat) -> Chat:
    """Gives each call its arguments as an object or as JSON text, as the template wants them."""
    dialect = dialect_of(tokenizer)
    return _map_functions(chat, lambda function: _with_fitting_arguments(function, dialect))


def fit_chat(tokenizer: Any, chat: Chat, variables: Variables) -> Chat:
    """Its calls' arguments must have been through `fit_arguments`."""
    dialect, source = dialect_of(tokenizer), template_source(tokenizer, variables) or ""
    chat = [_with_known_words(message, source) for message in chat]
    if dialect.syntaxes and (form := dialect.syntaxes[0].call_id):
        chat = _with_ids(chat, lambda id, name, index: forms.fill(form, name=name, index=index))

    def is_needed(repair: Repair, probe: Chat) -> bool:
        tools = PROBE_TOOLS if variables.get("tools") else {}
        probe, marks = _marked(probe, dialect)
        before, after = (try_render(tokenizer, tried, tools) for tried in (probe, repair(probe)))
        return all(mark in after for mark in marks) and not all(mark in before for mark in marks)

    for repair, probe in _repairs(dialect):
        if (repaired := repair(chat)) != chat and is_needed(repair, probe):
            chat = repaired
    return chat


def dropped_part(tokenizer: Any, chat: Chat, variables: Variables) -> str | None:
    """Names the first call, or message that is not the user's or the assistant's, of which the
    template writes nothing."""
    marked, marks = _marked(chat, dialect_of(tokenizer))
    if marks and (text := try_render(tokenizer, marked, variables)):
        written = set(re.findall(r"mark\d+here", text))
        return next((name for mark, name in marks.items() if mark not in written), None)
    return None


def reasoning_of(message: Message) -> str:
    texts = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in texts if text and isinstance(text, str)), "")


def _repairs(dialect: Dialect) -> Iterator[tuple[Repair, Chat]]:
    """Each with a chat that shows whether a template needs it."""
    system, user = ({"role": role, "content": "Hi"} for role in ("system", "user"))
    answer = {"role": "assistant", "content": "Hi"}
    question, call, result = probe_chat(PROBE.arguments)
    nameless = {key: value for key, value in result.items() if key != "name"}
    yield _join_leading_systems, [system, system, user]
    yield _join_systems, [system, user, answer, system, user]
    yield _name_results, [question, call, nameless]
    yield _shorten_ids, probe_chat(PROBE.arguments, ("call_0",))
    yield _one_call_a_turn, probe_chat(PROBE.arguments, ("000000000", "000000001"))
    if dialect.syntaxes:
        yield lambda chat: _calls_in_content(chat, dialect), [question, call, result]


def _marked(chat: Chat, dialect: Dialect) -> tuple[Chat, dict[str, str]]:
    """The chat with a unique word in each part that must be written, and what each stands for."""
    marks: dict[str, str] = {}

    def new_mark(name: str) -> str:
        marks[mark := f"mark{len(marks)}here"] = name
        return mark

    def mark_function(function: Message) -> Message:
        arguments = {"probe_key": new_mark("tool_calls")}
        return _with_fitting_arguments(function | {"arguments": arguments}, dialect)

    def mark_message(message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role in ("user", "assistant") or not content.strip():
            return message
        return message | {"content": content + new_mark(f"{role!r} messages")}

    return [mark_message(message) for message in _map_functions(chat, mark_function)], marks


def _with_known_words(message: Message, source: str) -> Message:
    """Clients and templates differ in their words for the system's role and for reasoning."""
    if message["role"] == "developer" and not re.search("""['"]developer['"]""", source):
        return message | {"role": "system"}
    if not (reasoning := reasoning_of(message)):
        return message
    # gpt-oss has one place for a calling message's content or its thinking, and refuses both.
    has_both = message["content"] and message.get("tool_calls")
    return dict.fromkeys(REASONING_KEYS[: 2 if has_both else 3], reasoning) | message


def _with_fitting_arguments(function: Message, dialect: Dialect) -> Message:
    arguments = function.get("arguments") or {}
    if dialect.takes_objects and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model may have written what is not JSON
            arguments = parse_json(arguments)
    elif not dialect.takes_objects and not isinstance(arguments, str):
        arguments = write_json(arguments)
    return function | {"arguments": arguments}


def _function(call: Message) -> Message:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _map_functions(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    def changed(call: Message) -> Message:
        function = _function(call)
        return change(dict(call)) if function is call else {**call, "function": change(function)}

    return [
        message | {"tool_calls": [changed(call) for call in message["tool_calls"]]}
        if message.get("tool_calls")
        else message
        for message in chat
    ]


def _join_leading_systems(chat: Chat) -> Chat:
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat))
    return _join_systems(leading) + chat[len(leading) :]


def _join_systems(chat: Chat) -> Chat:
    systems = [message for message in chat if message["role"] in SYSTEM_ROLES]
    if not systems or any(IMAGES_KEY in message for message in systems):
        return chat
    joined = systems[0] | {"content": "\n\n".join(message["content"] for message in systems)}
    return [joined, *(message for message in chat if message["role"] not in SYSTEM_ROLES)]


def _name_results(chat: Chat) -> Chat:
    names, named = {}, []
    for message in chat:
        for call in message.get("tool_calls") or ():
            names[str(call.get("id"))] = _function(call).get("name")
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        named.append({"name": name} | message if name else message)
    return named


def _shorten_ids(chat: Chat) -> Chat:
    def short(id: str, name: str, index: int) -> str:
        return id if SHORT_ID.fullmatch(id) else hashlib.sha256(b"%d" % index).hexdigest()[:9]

    return _with_ids(chat, short)


def _with_ids(chat: Chat, new_id: Callable[[str, str, int], str]) -> Chat:
    """`new_id` takes a call's id, its name and its number. A result without a known id answers
    the first call that has none yet."""
    numbers, renamed = count(), []
    unanswered: list[tuple[object, str]] = []  # the last calls' old and new ids
    for message in chat:
        if calls := message.get("tool_calls"):
            names = [str(_function(call).get("name")) for call in calls]
            ids = list(map(new_id, (str(call.get("id")) for call in calls), names, numbers))
            unanswered = [(call.get("id"), id) for call, id in zip(calls, ids, strict=True)]
            calls = [call | {"id": id} for call, id in zip(calls, ids, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            places = (
                n for n, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")
            )
            message = message | {"tool_call_id": unanswered.pop(next(places, 0))[1]}
        renamed.append(message)
    return renamed


def _one_call_a_turn(chat: Chat) -> Chat:
    """Each call is followed by its result, as if they had been made one after another."""
    turns, at = [], 0
    while at < len(chat):
        message, at = chat[at], at + 1
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            turns.append(message)
            continue
        results = list(takewhile(lambda m: m["role"] == "tool", chat[at : at + len(calls)]))
        at += len(results)
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            places = (n for n, m in enumerate(results) if m.get("tool_call_id") == call.get("id"))
            if results:
                turns.append(results.pop(next(places, 0)))
    return turns


def _calls_in_content(chat: Chat, dialect: Dialect) -> Chat:
    """For a template that offers tools but writes no calls, as SmolLM3's."""

    def written(message: Message) -> Message:
        functions = [_function(call) for call in message.get("tool_calls") or ()]
        if not functions or not all(isinstance(f["arguments"], dict) for f in functions):
            return message
        calls = dialect.syntaxes[0].write(
            [Call(str(f.get("name")), f["arguments"]) for f in functions]
        )
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}

    return [written(message) for message in chat]
