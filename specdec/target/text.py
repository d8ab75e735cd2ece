"""Turns prompts into token ids."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from specdec.errors import SpecdecError, first_line

# Text (one user message, if the model has a chat template), chat messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

# Text with more characters than this for each token of context is refused without tokenising.
MOST_CHARACTERS_A_TOKEN = 64


def encode_prompt(tokenizer: Any, prompt: Prompt, context_length: int) -> list[int]:
    items: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if hasattr(items, "tolist"):
        items = items.tolist()
    if isinstance(items, bytes | bytearray):
        raise SpecdecError("The prompt is bytes. Decode it to text first.")
    if isinstance(items, Sequence) and all(isinstance(i, numbers.Integral) for i in items):
        tokens = [int(token) for token in items]
    elif isinstance(items, Sequence) and all(map(_is_message, items)):
        tokens = _encode_messages(tokenizer, items, context_length)
    else:
        raise SpecdecError(
            "A prompt must be text, token ids, or messages with a role and a text content each."
        )
    if not tokens:
        raise SpecdecError("The prompt is empty. Give some text.")
    if len(tokens) >= context_length:
        raise _too_long(f"{len(tokens):,} tokens", context_length)
    return tokens


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and "role" in item and isinstance(item.get("content"), str)


def _encode_messages(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], context_length: int
) -> list[int]:
    text = "\n\n".join(message["content"] for message in messages)
    if not text.strip():
        return []
    if len(text) > MOST_CHARACTERS_A_TOKEN * context_length:
        raise _too_long(f"{len(text):,} characters", context_length)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecdecError("The prompt is not valid Unicode. Give it as UTF-8.") from None
    if not tokenizer.has_chat_template:
        return tokenizer.encode(text, verbose=False)
    try:
        chat = tokenizer.apply_chat_template(
            [dict(message) for message in messages], add_generation_prompt=True, tokenize=False
        )
    except jinja2.TemplateError as error:
        raise SpecdecError(
            f"The model's chat template refuses these messages: {first_line(error)}"
        ) from error
    return tokenizer.encode(chat, add_special_tokens=False, verbose=False)


def _too_long(size: str, context_length: int) -> SpecdecError:
    return SpecdecError(
        f"The prompt has {size}, but the model's context holds {context_length:,} tokens, "
        "answer included. Shorten it."
    )
