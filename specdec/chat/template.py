"""A model's chat template: finds it, runs it, and checks its variables."""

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
SETTINGS = ("now", "chat_template")  # variables that are read here, and not by the template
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


def check_variables(variables: Variables) -> None:
    if "chat_template" in variables and variables["chat_template"] is not False:
        raise SpecdecError("chat_template can only be false. Put a template in the model's folder.")
    if taken := ARGUMENTS.intersection(variables).difference(CONTENTS, SETTINGS):
        raise SpecdecError(f"{min(taken)!r} is no variable of a chat template. Leave it out.")


def check_switches(tokenizer: Any, variables: Variables) -> None:
    switches = variables.keys() - {*CONTENTS, *SETTINGS}
    if switches and (source := template_source(tokenizer, variables)) is not None:
        _check_read(source, frozenset(switches))


def reads_variable(tokenizer: Any, variables: Variables, name: str) -> bool:
    """A template in Python is taken to read any."""
    source = template_source(tokenizer, variables)
    return source is None or name in _names_in(source)


def template_source(tokenizer: Any, variables: Variables) -> str | None:
    """The template's Jinja source: "" if none is used, and None if it is written in Python."""
    if not uses_template(tokenizer, variables):
        return ""
    if tokenizer._chat_template or tokenizer.chat_template is None:
        return None
    try:
        return str(tokenizer.get_chat_template(tools=variables.get("tools")))
    except ValueError as error:
        raise SpecdecError(f"The model has no default chat template: {first_line(error)}") from None


def render(tokenizer: Any, messages: list[Message], variables: Variables) -> str:
    """Without a template, the text is the contents alone."""
    if not uses_template(tokenizer, variables):
        return "\n\n".join(message["content"] for message in messages)
    continues = messages[-1]["role"] == "assistant"
    options = {**variables, "tokenize": False, "add_generation_prompt": not continues}
    options |= {"continue_final_message": True} if continues else {}
    now = _as_time(options["now"]) if "now" in options else None
    try:
        if (source := template_source(tokenizer, variables)) is None:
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


def try_render(tokenizer: Any, messages: list[Message], variables: Variables) -> str:
    """Returns "" if the template refuses."""
    with suppress(SpecdecError):
        return render(tokenizer, messages, variables)
    return ""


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


def _as_time(now: object) -> datetime:
    try:
        return datetime.fromisoformat(str(now))
    except ValueError:
        raise SpecdecError(f"now={now} is no date. Write it as in 2026-01-31.") from None


@functools.lru_cache(maxsize=16)
def _names_in(source: str) -> frozenset[str]:
    plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # transformers' own tag
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    return frozenset(node.name for node in tree.find_all(jinja2.nodes.Name))


@functools.lru_cache(maxsize=64)  # so it warns once
def _check_read(source: str, names: frozenset[str]) -> None:
    """Warns of variables that the template never reads, and raises if one looks like a typo."""
    read = _names_in(source)
    unread = sorted(names - read)
    for name in unread:
        if meant := difflib.get_close_matches(name, read - names - ARGUMENTS, 1, cutoff=0.69):
            raise SpecdecError(f"The chat template has no variable {name!r}. Try {meant[0]!r}.")
    if unread:
        listed = ", ".join(map(repr, unread))
        log.warning(
            "This model's chat template does not read %.200s, so that has no effect.", listed
        )
