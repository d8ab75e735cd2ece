"""From a row to a conversation. Each field is popped as it is read, and the rest are noted."""

import hashlib
import json
import re
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from specdec.chat.encoding import listed
from specdec.chat.images import IMAGES_KEY, Image, add_images
from specdec.chat.images import PLACE as IMAGE
from specdec.chat.template import Message
from specdec.errors import SpecdecError
from specdec.prompts.messages import parsed, read_functions, read_history, read_message
from specdec.prompts.references import take_references
from specdec.prompts.rows import (
    AUDIO_FIELDS,
    CHOICE_FIELDS,
    CONTEXT_FIELDS,
    ID_FIELDS,
    IMAGE_FIELDS,
    MAX_CHARACTERS,
    PLACE,
    SYSTEM_FIELDS,
    Columns,
    Conversation,
    plain_name,
)

Fields = dict[str, Any]

# SPEED-Bench has this in place of a prompt that it may not redistribute.
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
MARKER = re.compile(r"<(image|video)>\n?")
LETTERED = re.compile(r"\(?[A-Z][.)]")


def parse_row(row: object, where: str, columns: Columns) -> Conversation:
    if not isinstance(row, dict):
        raise SpecdecError(f'{where} is not an object. Write one a line, as in {{"prompt": "Hi"}}.')
    if isinstance(row.get("body"), dict) and "url" in row:
        row = _request_as_row(row, where, columns)
    fields = columns.fields_of(row)
    placed = _placed(row, fields, where, columns)
    name, prompt = _take_prompt(row, fields, where, columns)
    category = str(fields.pop("category", "")).strip()
    ids = [fields.pop(key) for key in ID_FIELDS if key in fields]
    fields = {key: value for key, value in fields.items() if key not in placed}
    if sounds := [key for key in AUDIO_FIELDS if fields.get(key)]:
        raise SpecdecError(
            f"{where} has {sounds[0]!r}, but a prompt is text and images. "
            f"Give data.ignore={sounds[0]}."
        )

    has_choices = not fields.keys().isdisjoint(CHOICE_FIELDS)
    spare = _images(fields, where, columns)
    variables = _variables(fields, where)
    chat, later_turns = _read_chat(prompt, fields, where, columns, spare)
    asked = next(message for message in reversed(chat) if message["role"] == "user")
    if columns.template is None or "{prompt}" in columns.template:
        asked["content"] = _with_material(asked["content"], name, fields, where)
    elif name not in placed:
        fields[name] = prompt
    _check_turns([asked["content"] + "".join(placed.values()), *later_turns], chat, where)

    _place_images(chat, asked, spare)
    conversation = Conversation.of_chat(chat, later_turns, variables)
    prompt_id = _prompt_id(ids, conversation, placed, where)
    if columns.template is not None:
        asked["content"] = _fill(columns.template, asked["content"], placed)
        conversation = Conversation.of_chat(chat, later_turns, variables)
    _check_text(prompt_id + category + _as_json(conversation.contents(), where, False), where)
    # MT-Bench and Spec-Bench have `turns`, and their references only guide a judge.
    is_judged = later_turns or (name == "turns" and "reference" in fields)
    references = () if is_judged else take_references(fields, has_choices)
    columns.note_unread(fields)
    return replace(conversation, prompt_id=prompt_id, category=category, references=references)


def _images(fields: Fields, where: str, columns: Columns) -> list[Image]:
    found = []
    try:
        for name in IMAGE_FIELDS:
            given = parsed(fields.pop(name, None)) or []
            is_one_video = name == "video" and given  # then a list holds its frames
            for source in [given] if is_one_video else listed(given):
                found.append(Image.of(source, name.removesuffix("s"), columns.folder))
    except SpecdecError as error:
        raise SpecdecError(f"{where}: {error}") from error
    return found


def _place_images(chat: list[Message], asked: Message, spare: list[Image]) -> None:
    """Puts images where LLaVA's and ShareGPT's rows write <image>, or else before the question."""
    for message in chat:
        if spare and IMAGES_KEY not in message and MARKER.search(message["content"]):
            text = message["content"].replace(IMAGE, "")
            message["content"], count = MARKER.subn(IMAGE, text, len(spare))
            message[IMAGES_KEY] = spare[:count]
            del spare[:count]
    add_images(asked, spare)


def _placed(row: Fields, fields: Fields, where: str, columns: Columns) -> dict[str, str]:
    for name in columns.places:
        if name not in fields and name not in map(plain_name, row):
            raise SpecdecError(f"{where} has no field {name!r}. Check data.template.")
    return {name: _text(fields.get(name, "")) for name in columns.places}


def _request_as_row(line: Fields, where: str, columns: Columns) -> Fields:
    """Converts a line of an OpenAI batch file. A last assistant message is to be continued."""
    body, url = dict(line["body"]), str(line["url"]).rstrip("/")
    if url.endswith("/responses"):
        body["system"] = body.pop("instructions", None)
    elif not url.endswith("/completions"):
        raise SpecdecError(
            f"{where} is a request to {url[:40]!r}, which writes no text. Remove it."
        )
    elif not url.endswith("/chat/completions"):
        if not isinstance(body.get("prompt"), str):
            raise SpecdecError(f"{where} needs one text as its prompt. Give each its own line.")
        body["chat_template_kwargs"] = {"chat_template": False}
    body.pop("model", None)
    # Settings such as max_tokens are the command's own, for all rows alike.
    columns.unread.update({repr(k): None for k, v in body.items() if type(v) in (int, float)})
    rest = {key: value for key, value in line.items() if key not in ("body", "url", "method")}
    return {"continue_final_message": True, "id": rest.pop("custom_id", None)} | rest | body


def _take_prompt(row: Fields, fields: Fields, where: str, columns: Columns) -> tuple[str, Any]:
    group = columns.group(set(map(plain_name, row)))
    filled = [plain_name(key) for key, value in row.items() if value is not None]
    given = [name for name in filled if name in group and name in fields]
    if not group or len(given) > 1:
        has = ", ".join(map(repr, list(row)[:8])) or "no fields"
        usual = 'either "prompt", "turns", "question" or "messages"'
        raise SpecdecError(
            f"{where} needs {repr(columns.chosen) if columns.chosen else usual}, but has {has}. "
            "Name the one that holds the prompts with data.column."
        )
    return (given[0], fields.pop(given[0])) if given else ("", "")


def _read_chat(
    prompt: object, fields: Fields, where: str, columns: Columns, spare: list[Image]
) -> tuple[list[Message], list[str]]:
    """The messages that the target first answers, and the user's turns after that."""
    items: list[Any] = prompt if isinstance(prompt, list) else [prompt]
    continues = fields.pop("continue_final_message", None) is True
    if not items:
        raise _empty(where)
    if all(isinstance(item, str) for item in items):
        chat, later_turns = [{"role": "user", "content": items[0]}], items[1:]
    elif all(isinstance(item, dict) for item in items):
        chat, later_turns = [read_message(item, where, columns, spare) for item in items], []
    else:
        raise SpecdecError(
            f"{where} has a prompt that is not text. Give a string, or a list of them."
        )
    if not any(message["role"] == "user" for message in chat):
        raise SpecdecError(f"{where} has no message from the user. Add one.")
    while chat[-1]["role"] == "assistant" and not continues:  # the data set's own answer
        columns.unread["the assistant's last message"] = None
        chat.pop()

    chat = read_history(fields.pop("history", None), where, columns) + chat
    for name in SYSTEM_FIELDS:  # a chat's own system message comes first, as in LLaMA-Factory
        text = fields.get(name)
        if isinstance(text, str) and text.strip() and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": fields.pop(name)})
    return chat, later_turns


def _with_material(text: str, name: str, fields: Fields, where: str) -> str:
    """Adds what a question is about. An instruction comes before that, and a question after it."""
    extra = str(fields.pop("input", "")) if name in ("question", "instruction") else ""
    contexts = [c for key in CONTEXT_FIELDS if key in fields for c in _material(fields, key, where)]
    choices = [c for key in CHOICE_FIELDS if key in fields for c in _material(fields, key, where)]
    if not text.strip():
        if contexts:
            raise SpecdecError(
                f"{where} has a context, but asks nothing of it. "
                "Give the task, as in data.template='Summarise this: {row.context}'."
            )
        return text
    contexts = [context for context in contexts if context not in text]
    parts = [text, extra, *contexts] if name == "instruction" else [*contexts, text, extra]
    return "\n\n".join(part for part in (*parts, _listed(choices, text)) if part.strip())


def _listed(choices: list[str], question: str) -> str:
    """Gives each choice a line and a letter, unless it has one or the question lists them."""
    if "\n" in question and all(choice in question for choice in choices):
        return ""
    if not 1 < len(choices) <= len(ascii_uppercase) or all(map(LETTERED.match, choices)):
        return "\n".join(choices)
    return "\n".join(map("{}. {}".format, ascii_uppercase, choices))


def _material(fields: Fields, name: str, where: str) -> list[str]:
    value = fields.pop(name)
    if isinstance(value, dict) and value.keys() == {"label", "text"}:  # ARC's choices
        value = value["text"]
    elif isinstance(value, dict) and all(len(key) == 1 for key in value):  # choices by letter
        value = [f"{letter}. {text}" for letter, text in value.items()]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise SpecdecError(
            f"{where} has a {name!r} that is not text. "
            f"Place it with {{row.{name}}} in data.template, or give data.ignore={name}."
        )
    return [str(item) for item in items if str(item).strip()]


def _variables(fields: Fields, where: str) -> Fields:
    variables = parsed(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict):
        raise SpecdecError(f"{where} has chat_template_kwargs that are no object. Make them one.")
    given = fields.pop("tools", None) or fields.pop("functions", None)
    if tools := read_functions(given, "a tool", where):
        variables = variables | {"tools": tools}
    documents = fields.get("documents")
    if documents and isinstance(documents, list) and all(isinstance(d, dict) for d in documents):
        variables = variables | {"documents": fields.pop("documents")}
    return variables


def _prompt_id(
    names: list[Any], conversation: Conversation, placed: dict[str, str], where: str
) -> str:
    if not names:  # an id made from the text survives a reordering of the file
        turns, *history = conversation.contents()
        text = _as_json([*history, *turns, *placed.values()], where)
        return hashlib.sha256(text.encode()).hexdigest()[:12]
    is_whole = isinstance(names[0], float) and names[0].is_integer()  # as a spreadsheet saves 12
    return str(int(names[0]) if is_whole else names[0]).strip()


def _fill(template: str, prompt: str, placed: dict[str, str]) -> str:
    return PLACE.sub(lambda place: placed[plain_name(place[1])] if place[1] else prompt, template)


def _text(value: object) -> str:
    return "\n".join(map(_text, value)) if isinstance(value, list) else str(value)


def _as_json(value: object, where: str, escaped: bool = True) -> str:
    try:
        return json.dumps(value, ensure_ascii=escaped)
    except TypeError as error:
        raise SpecdecError(
            f"{where} has a value that is not JSON ({error}). Make it text."
        ) from None


def _check_turns(turns: list[str], chat: list[Message], where: str) -> None:
    if not all(turn.strip() for turn in turns):
        raise _empty(where)
    if any(text.startswith(PLACEHOLDER) for text in (*turns, *(m["content"] for m in chat))):
        raise SpecdecError(
            f"{where} has SPEED-Bench's placeholder for a prompt. "
            "Fetch the prompts with its prepare.py."
        )


def _check_text(text: str, where: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise SpecdecError(f"{where} has over {MAX_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecdecError(f"{where} has half of a \\u surrogate pair. Remove it.") from None


def _empty(where: str) -> SpecdecError:
    return SpecdecError(f"{where} has an empty prompt. Fill it in, or remove the line.")
