"""Turns prompts into token ids."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from specdec.chat.images import IMAGES_KEY, Image, add_images, read_content
from specdec.chat.markers import tokenize
from specdec.chat.media import MediaTokens, media_of
from specdec.chat.template import Message, Variables, uses_template
from specdec.chat.writing import write_chat
from specdec.errors import SpecdecError

# Text (one user message, if the model has a chat template), chat messages, token ids, or a mapping
# of "messages" and this chat's own variables for the template, such as "tools". It may
# also have "images", for the last message from the user.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]

# Text with more characters than this for each token of context is refused without tokenising.
MAX_CHARACTERS_A_TOKEN = 64
PIECE_CHARACTERS = 1 << 17


class PromptTooLong(SpecdecError):
    def __init__(self, size: str, context_length: int) -> None:
        super().__init__(size, context_length)
        self.size, self.context_length = size, context_length

    def __str__(self) -> str:
        return (
            f"The prompt has {self.size}, but the model's context holds {self.context_length:,} "
            "tokens, answer included. Shorten it."
        )


class Encoder(Protocol):
    def __call__(self, prompt: Prompt, template_kwargs: Variables | None = None) -> list[int]: ...


def encode_prompt(
    tokenizer: Any,
    with_images: Callable[[str, list[Image], int], list[int]],
    prompt: Prompt,
    template_kwargs: Variables | None = None,
    *,
    context_length: int,
) -> list[int]:
    if template_kwargs is not None and not isinstance(template_kwargs, Mapping):
        raise SpecdecError("template_kwargs must be a dict, as in {'enable_thinking': False}.")
    variables = dict(template_kwargs or {})
    items: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(items, Mapping):
        variables |= items
        items = variables.pop("messages", None)
    images = [Image.of(image) for image in listed(variables.pop("images", None))]
    if hasattr(items, "tolist"):
        items = items.tolist()
    if isinstance(items, bytes | bytearray):
        raise SpecdecError("The prompt is bytes. Decode it to text first.")
    if not isinstance(items, Sequence):
        raise _not_a_prompt()
    if all(isinstance(i, numbers.Integral) for i in items):
        if images:
            raise SpecdecError("Token ids take no images. Give the prompt as text or messages.")
        if items and variables.keys() - {"now"}:
            raise SpecdecError("Token ids go through no template. Leave template_kwargs out.")
        tokens = [int(token) for token in items]
        tokens = MediaTokens(tokens, media) if (media := media_of(items)) else tokens
    else:
        messages = [_message(item, images) for item in items]
        add_images(next((m for m in messages[::-1] if m["role"] == "user"), messages[-1]), images)
        tokens = _encode_chat(tokenizer, with_images, messages, variables, context_length)
    if not tokens:
        raise SpecdecError("The prompt is empty. Give some text.")
    if len(tokens) >= context_length:
        raise PromptTooLong(f"{len(tokens):,} tokens", context_length)
    return tokens


def with_images(prompt: Prompt, images: Any) -> Prompt:
    if not listed(images):
        return prompt
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {**(chat if isinstance(chat, Mapping) else {"messages": chat}), "images": images}


def listed(images: Any) -> list[Any]:
    """One image may stand for a list of them."""
    return list(images) if isinstance(images, list | tuple) else [] if images is None else [images]


def _message(item: object, spare: list[Image]) -> Message:
    if not (isinstance(item, Mapping) and isinstance(item.get("role"), str)):
        raise _not_a_prompt()
    content, calls = item.get("content"), item.get("tool_calls") or []
    if not (isinstance(calls, Sequence) and all(isinstance(call, Mapping) for call in calls)):
        raise SpecdecError("A message's tool_calls must be a list, with a dict for each call.")
    parts = read_content("" if calls and content is None else content, spare)
    if parts is None:
        raise _not_a_prompt()
    text, images = parts
    return {**item, "content": text} | ({IMAGES_KEY: images} if images else {})


def _encode_chat(
    tokenizer: Any,
    with_images: Callable[[str, list[Image], int], list[int]],
    messages: list[Message],
    variables: Variables,
    context_length: int,
) -> list[int]:
    images = [image for message in messages for image in message.get(IMAGES_KEY, ())]
    contents = "".join(message["content"] for message in messages)
    if not contents.strip():
        return []
    _check_size(contents, context_length)
    _check_size(text := write_chat(tokenizer, messages, variables), context_length)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecdecError("The prompt is not valid Unicode. Give it as UTF-8.") from None
    if len(text) > max(PIECE_CHARACTERS, 2 * context_length):
        _check_count(tokenizer, text, context_length)
    if images:
        return with_images(text, images, context_length)
    if uses_template(tokenizer, variables):  # which writes the special tokens itself
        return tokenize(tokenizer, text)
    return tokenizer.encode(text, verbose=False)


def _check_size(text: str, context_length: int) -> None:
    if len(text) > MAX_CHARACTERS_A_TOKEN * context_length:
        raise PromptTooLong(f"{len(text):,} characters", context_length)


def _check_count(tokenizer: Any, text: str, context_length: int) -> None:
    """Refuses far too many tokens piece by piece, as tokenising takes 300 bytes a character."""
    count = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        count += len(tokenize(tokenizer, text[start : start + PIECE_CHARACTERS]))
        if count > 2 * context_length:
            raise PromptTooLong(f"over {2 * context_length:,} tokens", context_length)


def _not_a_prompt() -> SpecdecError:
    return SpecdecError(
        "A prompt must be text, token ids, or messages with a role, and text or images, each."
    )
