"""From a row of any source to a conversation."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from specdec.errors import SpecdecError

MOST_BYTES, MOST_ROWS, MOST_CHARACTERS = 256 << 20, 1_000_000, 16 << 20
ID_FIELDS = ("prompt_id", "question_id", "task_id", "id")
CHAT_FIELDS = ("messages", "conversations", "conversation")
LIST_FIELDS = ("turns", *CHAT_FIELDS)
PROMPT_FIELDS = (  # the first group that a row has wins
    ("prompt", "turns"),
    ("question", "instruction"),
    CHAT_FIELDS,
    ("query", "problem", "prompt_text", "user_prompt"),
    ("text", "input"),
)
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names

Row = tuple[Any, str]  # with its place in the source


@dataclass(frozen=True)
class Conversation:
    prompt_id: str
    category: str
    turns: tuple[str, ...]  # the user's messages, which the target answers one after another
    history: tuple[tuple[str, str], ...] = ()  # the roles and texts that come before them

    def messages(self, answers: Iterable[str] = ()) -> list[dict[str, str]]:
        """The chat up to the turn that follows `answers`."""
        chat = [*self.history, ("user", self.turns[0])]
        for answer, turn in zip(answers, self.turns[1:], strict=False):
            chat += [("assistant", answer), ("user", turn)]
        return [{"role": role, "content": text} for role, text in chat]


def sequence_id(prompt_id: str, turn: int) -> str:
    """Keys a turn's draws. A run and a trace must agree on it."""
    return f"{prompt_id}/{turn}"


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Columns:
    chosen: str | None = None  # holds the prompts; by default one of the usual names does

    def are_among(self, names: Iterable[str]) -> bool:
        return bool(self.group(set(map(plain_name, names))))

    def group(self, names: set[str]) -> tuple[str, ...]:
        groups = PROMPT_FIELDS if self.chosen is None else [(plain_name(self.chosen),)]
        return next((group for group in groups if names.intersection(group)), ())

    def worth_reading(self, names: list[str]) -> list[str]:
        """All of them if none holds prompts, so that the error can list them."""
        group = self.group(set(map(plain_name, names)))
        wanted = {*group, *ID_FIELDS, "category", "input"}
        return [name for name in names if not group or plain_name(name) in wanted]


def check_count(rows: int, source: object) -> None:
    if rows > MOST_ROWS:
        raise SpecdecError(f"{source} has over {MOST_ROWS:,} rows. Take a sample of it.")


def limited(rows: Iterable[Row], source: object) -> Iterator[Row]:
    """For sources whose size on disk does not bound what they hold."""
    size = 0
    for count, (row, where) in enumerate(rows, start=1):
        check_count(count, source)
        size += sum(len(str(value)) for value in row.values())
        if size > 2 * MOST_BYTES:
            raise SpecdecError(f"{source} holds over {MOST_BYTES >> 19} MB of text. Take a sample.")
        yield row, where


def parse_row(row: object, where: str, columns: Columns) -> Conversation:
    if not isinstance(row, dict):
        raise SpecdecError(f'{where} is not an object. Write one a line, as in {{"prompt": "Hi"}}.')
    fields: dict[str, Any] = {plain_name(k): v for k, v in row.items() if v is not None}
    group = columns.group(set(map(plain_name, row)))
    given = [v for k, v in row.items() if v is not None and plain_name(k) in group]
    if not group or len(given) > 1:
        has = ", ".join(map(repr, list(row)[:8])) or "no fields"
        usual = 'either "prompt", "turns", "question" or "messages"'
        raise SpecdecError(
            f"{where} needs {repr(columns.chosen) if columns.chosen else usual}, but has {has}. "
            "Name the one that holds the prompts with data.column."
        )
    prompt = given[0] if given else ""
    extra = str(fields.get("input", "")) if "instruction" in group else ""
    if extra.strip() and isinstance(prompt, str) and prompt.strip():
        prompt = f"{prompt}\n\n{extra}"
    history, turns = _read_chat(prompt, where)

    name = next((fields[field] for field in ID_FIELDS if field in fields), None)
    if name is None:  # from the text, so that it survives a reordering of the file
        name = hashlib.sha256(json.dumps([*history, *turns]).encode()).hexdigest()[:12]
    elif isinstance(name, float) and name.is_integer():  # as a spreadsheet saves 12
        name = int(name)
    category = str(fields.get("category", "")).strip()
    conversation = Conversation(str(name).strip(), category, tuple(turns), tuple(history))
    text = "".join([*turns, *(text for _, text in history)])
    if len(text) > MOST_CHARACTERS:
        raise SpecdecError(f"{where} has over {MOST_CHARACTERS:,} characters. Shorten it.")
    try:
        (conversation.prompt_id + category + text).encode()
    except UnicodeEncodeError:
        raise SpecdecError(f"{where} has half of a \\u surrogate pair. Remove it.") from None
    return conversation


def _read_chat(prompt: Any, where: str) -> tuple[list[tuple[str, str]], list[str]]:
    """The history and the turns. Of messages, the last from the user is the one to answer."""
    history, turns = list[tuple[str, str]](), prompt if isinstance(prompt, list) else [prompt]
    if turns and all(isinstance(turn, dict) for turn in turns):
        history = [_read_message(message, where) for message in turns]
        while history and history[-1][0] != "user":
            history.pop()
        if not history:
            raise SpecdecError(f"{where} has no message from the user. Add one.")
        turns = [history.pop()[1]]
    if not all(isinstance(turn, str) for turn in turns):
        raise SpecdecError(
            f"{where} has a prompt that is not text. Give a string, or a list of them."
        )
    if not turns or not all(turn.strip() for turn in turns):
        raise SpecdecError(f"{where} has an empty prompt. Fill it in, or remove the line.")
    return history, turns


def _read_message(message: dict[str, Any], where: str) -> tuple[str, str]:
    fields = {plain_name(key): value for key, value in message.items()}
    role, text = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(text, list) and all(isinstance(part, dict) for part in text):
        parts = [part.get("text") for part in text]
        text = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not (isinstance(role, str) and isinstance(text, str)):
        raise SpecdecError(f'{where} has a message that is not text. Give "role" and "content".')
    return ROLES.get(plain_name(role), plain_name(role)), text
