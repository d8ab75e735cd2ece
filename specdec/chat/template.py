"""A model's chat template: finds it, writes a chat with it, and sees that nothing was left out."""

import copy
import difflib
import functools
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from string import ascii_letters
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from specdec.chat.images import IMAGES_KEY, PLACE
from specdec.errors import SpecdecError, first_line

log = logging.getLogger(__name__)

Message = dict[str, Any]
Variables = Mapping[str, Any]

# Recorded work is all done on one day, so that its prompts are the same whenever it is repeated.
FIXED_DAY = {"now": "2026-01-01"}
CONTENTS = ("tools", "documents")  # variables that are part of the chat, and no switch
OURS = ("now", "chat_template")  # variables that are read here, and not by the template
ARGUMENTS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")

# transformers hands a template plain data only, so its clock is replaced in Jinja itself.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
    "{% set date = namespace(text=part) %}{% for code, value in date_codes.items() %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def find_template(tokenizer: Any, folder: Path) -> None:
    """Gives a tokenizer that has no template the one that is kept for the model's processor."""
    for file in (folder / name for name in PROCESSOR_FILES):
        if file.is_file() and not tokenizer.has_chat_template:
            try:
                template = json.loads(file.read_bytes()).get("chat_template")
            except (ValueError, AttributeError) as error:
                raise SpecdecError(f"{file.name} is damaged: {first_line(error)}") from error
            tokenizer.chat_template, tokenizer.has_chat_template = template, bool(template)


def uses_template(tokenizer: Any, variables: Variables) -> bool:
    return bool(tokenizer.has_chat_template) and variables.get("chat_template") is not False


def write_chat(tokenizer: Any, messages: list[Message], variables: Variables) -> str:
    """The text that the model goes on from. Without a template, it is the contents alone."""
    if "chat_template" in variables and variables["chat_template"] is not False:
        raise SpecdecError("chat_template can only be false. Put a template in the model's folder.")
    if taken := ARGUMENTS.intersection(variables).difference(CONTENTS, OURS):
        raise SpecdecError(f"{min(taken)!r} is no variable of a chat template. Leave it out.")
    if messages[-1]["role"] == "assistant":
        if messages[-1].get("tool_calls"):
            raise SpecdecError("The chat ends with a call of a tool. Add the tool's result.")
        if not messages[-1]["content"]:
            messages = messages[:-1]
    write = functools.partial(_render, tokenizer)
    messages = _with_fitting_arguments(write, messages, variables)
    text = write(messages, variables)

    for name, fewer, others in _without_each_part(messages, variables):
        if _attempt(write, fewer, others) == text:
            raise SpecdecError(
                f"The model has no chat template that writes {name}, so it would not see them. "
                "Use a model that has, or leave them out (in a file, with data.ignore)."
            )
    switches = variables.keys() - {*CONTENTS, *OURS}
    if switches and (source := _source(tokenizer, variables)) is not None:
        _check_read(source, frozenset(switches))
    return text


def _source(tokenizer: Any, variables: Variables) -> str | None:
    """The template's Jinja source: "" if none is used, and None if it is written in Python."""
    if not uses_template(tokenizer, variables):
        return ""
    if tokenizer._chat_template or tokenizer.chat_template is None:
        return None
    return str(tokenizer.get_chat_template(tools=variables.get("tools")))


def _render(tokenizer: Any, messages: list[Message], variables: Variables) -> str:
    if not uses_template(tokenizer, variables):
        return "\n\n".join(message["content"] for message in messages)
    continues = messages[-1]["role"] == "assistant"
    options = {**variables, "tokenize": False, "add_generation_prompt": not continues}
    options |= {"continue_final_message": True} if continues else {}
    now = _as_time(options["now"]) if "now" in options else None
    try:
        if (source := _source(tokenizer, variables)) is None:
            options.pop("now", None)
            return str(tokenizer.apply_chat_template(messages, **options))
        if now and "strftime_now" in source:
            codes = (f"%{flag}{letter}" for flag in ("", "-") for letter in ascii_letters)
            options["date_codes"] = {code: now.strftime(code) for code in codes}
            options["chat_template"] = STOPPED_CLOCK + source
        # Not through mlx-lm's wrapper, which overrides the template's own default for thinking.
        apply = tokenizer._tokenizer.apply_chat_template
        has_images = any(IMAGES_KEY in message for message in messages)
        if _needs_parts(apply, source) or (has_images and "image" in source):
            messages = _in_parts(messages)
        return str(apply(messages, **options))
    except Exception as error:  # a template is a program, and can raise anything
        raise SpecdecError(
            f"The model's chat template refuses these messages: {first_line(error)}"
        ) from error


def _needs_parts(apply: Callable[..., str], source: str) -> bool:
    """Some vision models' templates read only a list of parts, and make nothing of plain text."""
    probe = [{"role": "user", "content": "<probe>"}]

    def writes(messages: list[Message]) -> bool:
        with suppress(jinja2.TemplateError, TypeError):
            return "<probe>" in apply(messages, chat_template=source, tokenize=False)
        return False

    return "text" in source and not writes(probe) and writes(_in_parts(probe))


def _in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": list(_parts(message))} for message in messages]


def _parts(message: Message) -> Iterator[dict[str, str]]:
    images = message.get(IMAGES_KEY, ())
    texts = message["content"].split(PLACE, len(images))
    for text, image in zip_longest(texts, images):
        if text or not images:
            yield {"type": "text", "text": text}
        if image:
            yield {"type": image.kind}


def _attempt(write: Callable[..., str], messages: list[Message], variables: Variables) -> str:
    with suppress(SpecdecError):
        return write(messages, variables)
    return ""


def _as_time(now: object) -> datetime:
    try:
        return datetime.fromisoformat(str(now))
    except ValueError:
        raise SpecdecError(f"now={now} is no date. Write it as in 2026-01-31.") from None


def _with_fitting_arguments(
    write: Callable[..., str], messages: list[Message], variables: Variables
) -> list[Message]:
    """OpenAI's calls hold their arguments as JSON text. Some templates write that as it is. The
    rest expect an object, and would fail on the text or put it in quotes."""
    texts = [f["arguments"] for f in _functions(messages) if isinstance(f.get("arguments"), str)]
    if not texts:
        return messages
    chat = _attempt(write, messages, variables)
    if all(text in chat and json.dumps(text) not in chat for text in texts):
        return messages
    messages = copy.deepcopy(messages)
    for function in _functions(messages):
        if isinstance(text := function.get("arguments"), str):
            with suppress(ValueError):  # a model may have written a call that is not JSON
                function["arguments"] = json.loads(text or "{}")
    return messages


def _functions(messages: list[Message]) -> list[dict[str, Any]]:
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    return [f for call in calls if isinstance(f := call.get("function", call), dict)]


def _without_each_part(
    messages: list[Message], variables: Variables
) -> Iterator[tuple[str, list[Message], Variables]]:
    """Yields the name of each part that a template might silently drop, and the chat without it."""
    for name in filter(variables.get, CONTENTS):
        yield name, messages, {k: v for k, v in variables.items() if k != name}
    if any(message.get("tool_calls") for message in messages):
        bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
        yield "tool_calls", bare, variables
    for role in sorted(
        {m["role"] for m in messages if m["content"].strip()} - {"user", "assistant"}
    ):
        emptied = [m | {"content": ""} if m["role"] == role else m for m in messages]
        yield f"{role!r} messages", emptied, variables


@functools.lru_cache(maxsize=64)  # so it warns once
def _check_read(source: str, names: frozenset[str]) -> None:
    """Warns of variables that the template never reads, and raises if one looks like a typo."""
    plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # transformers' own tag
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    read = {node.name for node in tree.find_all(jinja2.nodes.Name)}
    for name in sorted(names - read):
        if meant := difflib.get_close_matches(name, read - names - ARGUMENTS, 1, cutoff=0.69):
            raise SpecdecError(f"The chat template has no variable {name!r}. Try {meant[0]!r}.")
        log.warning("This model's chat template does not read %r, so that has no effect.", name)
