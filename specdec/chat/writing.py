"""Writes a chat as the text that the model goes on from, or refuses if a part would be lost."""

from typing import Any

from specdec.chat.channels import Channels, Place
from specdec.chat.dialect import dialect_of
from specdec.chat.history import dropped_part, fit_arguments, fit_chat, reasoning_of
from specdec.chat.markers import break_typed_markers, restore_breaks
from specdec.chat.template import (
    CONTENTS,
    Message,
    Variables,
    check_switches,
    check_variables,
    render,
    try_render,
    uses_template,
)
from specdec.errors import SpecdecError


def write_chat(tokenizer: Any, messages: list[Message], variables: Variables) -> str:
    """Markers that were typed have a BREAK in them."""
    check_variables(variables)
    channels = dialect_of(tokenizer).channels if uses_template(tokenizer, variables) else None
    if messages[-1]["role"] == "assistant" and messages[-1].get("tool_calls"):
        raise SpecdecError("The chat ends with a call of a tool. Add the tool's result.")
    thought = open_thought(messages[-1], channels) if len(messages) > 1 else None
    if messages[-1]["role"] == "assistant" and (thought is not None or not messages[-1]["content"]):
        messages = messages[:-1]
    if uses_template(tokenizer, variables):
        messages = fit_arguments(tokenizer, messages)  # first, as JSON's escapes can hide a marker
        messages, variables = break_typed_markers(tokenizer, messages, variables)
        messages = fit_chat(tokenizer, messages, variables)
    text = render(tokenizer, messages, variables)
    _check_nothing_lost(tokenizer, messages, variables, text)
    check_switches(tokenizer, variables)
    if channels and thought is not None:
        message = {"role": "assistant", "content": thought}
        (begun,), _ = break_typed_markers(tokenizer, [message], {})
        text = _continue_thought(text, begun["content"], channels)
    return restore_breaks(text)


def open_thought(message: Message, channels: Channels | None) -> str | None:
    """The reasoning so far, if this is an assistant's message that stops inside it."""
    if channels is None or message["role"] != "assistant":
        return None
    content = message["content"].lstrip()
    if content.startswith(channels.reasoning_start) and channels.reasoning_end not in content:
        return str(content.removeprefix(channels.reasoning_start))
    return None if content else reasoning_of(message) or None


def _continue_thought(prompt: str, thought: str, channels: Channels) -> str:
    """Templates close an earlier message's reasoning, so this goes after the generation prompt."""
    place = channels.place_after(prompt)
    if place is Place.REASONING:
        return prompt + (thought.lstrip("\n") if prompt.endswith("\n") else thought)
    if place is Place.AFTER_REASONING:  # the template has written an empty block
        before, start, block = prompt.rpartition(channels.reasoning_start)
        prompt = before if start and block.strip() == channels.reasoning_end else prompt
    return prompt + channels.reasoning_start + thought


def _check_nothing_lost(
    tokenizer: Any, messages: list[Message], variables: Variables, text: str
) -> None:
    def is_dropped(name: str) -> bool:
        others = {key: value for key, value in variables.items() if key != name}
        return bool(variables.get(name)) and try_render(tokenizer, messages, others) == text

    lost = next(filter(is_dropped, CONTENTS), None) or dropped_part(tokenizer, messages, variables)
    if lost:
        raise SpecdecError(
            f"The model has no chat template that writes {lost}, so it would not see them all. "
            "Use a model that has, or leave them out (in a file, with data.ignore)."
        )
