"""What every source of prompts shares: a conversation, the fields' names, and the limits."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from specdec.chat.images import IMAGES_KEY
from specdec.errors import SpecdecError

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

MAX_BYTES, MAX_ROWS, MAX_CHARACTERS = 256 << 20, 1_000_000, 16 << 20
ID_FIELDS = ("prompt_id", "question_id", "task_id", "id")
CHAT_FIELDS = ("messages", "conversations", "conversation")
LIST_FIELDS = ("turns", "history", "tools", "choices", *CHAT_FIELDS)
PROMPT_FIELDS = (  # the first group that a row has wins
    ("prompt", "turns"),
    ("question", "instruction"),
    CHAT_FIELDS,
    ("query", "problem", "prompt_text", "user_prompt"),
    ("text", "input"),
)
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
CONTEXT_FIELDS = ("context", "contexts", "passage", "article", "document", "documents")
CHOICE_FIELDS = ("choices", "options", "choice_a", "choice_b", "choice_c", "choice_d")
IMAGE_FIELDS, AUDIO_FIELDS = ("image", "images", "video", "videos"), ("audio", "audios")
ANSWER_FIELDS = ("answer", "answers", "answerkey", "reference")
CHAT_EXTRAS = ("history", "tools", "functions", "chat_template_kwargs", "continue_final_message")
# These are read beside the prompt.
FURTHER_FIELDS = {"category", "input"}.union(
    ID_FIELDS,
    SYSTEM_FIELDS,
    CONTEXT_FIELDS,
    CHOICE_FIELDS,
    IMAGE_FIELDS,
    AUDIO_FIELDS,
    ANSWER_FIELDS,
    CHAT_EXTRAS,
)
PLACE = re.compile(r"\{prompt\}|\{row\.([\w -]+)\}")  # in data.template; other braces are text
MAX_NAMED = 5  # a message names this many unusable rows

Row = tuple[Any, str]  # a row, and its place in the source


@dataclass(frozen=True)
class Conversation:
    prompt_id: str
    category: str
    turns: tuple[str, ...]  # the user's messages, which the target answers one after another
    # The whole chat of the first turn, if it is more than the text of `turns[0]`.
    opening: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    variables: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for the chat template
    references: tuple[str, ...] = ()  # right answers to its one turn, for exact match

    @classmethod
    def of_chat(
        cls, chat: list[dict[str, Any]], later_turns: list[str], variables: Mapping[str, Any]
    ) -> Self:
        text = next(message["content"] for message in reversed(chat) if message["role"] == "user")
        is_bare = chat == [{"role": "user", "content": text}]
        return cls("", "", (text, *later_turns), () if is_bare else tuple(chat), variables)

    def messages(self, answers: Iterable[str] = ()) -> list[dict[str, Any]]:
        """The chat up to the turn that follows `answers`."""
        chat = list(self.opening) or [{"role": "user", "content": self.turns[0]}]
        for answer, turn in zip(answers, self.turns[1:], strict=False):
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
        return chat

    def prompt(self, answers: Sequence[str] = ()) -> Any:
        """The prompt as text, messages or a mapping: the simplest form that loses nothing.

        Stored answers have a hash of this form, so it must not change.
        """
        if self.variables:
            return {**self.variables, "messages": self.messages(answers)}
        return self.messages(answers) if self.opening or answers else self.turns[0]

    def contents(self) -> list[Any]:
        """All that goes into its prompts, as JSON data. Stored runs have a hash of this form."""
        chat = [
            m | {IMAGES_KEY: [image.digest for image in m[IMAGES_KEY]]} if IMAGES_KEY in m else m
            for m in self.messages()
        ]
        if self.variables or chat[-1]["role"] != "user" or any(len(m) > 2 for m in chat):
            return [self.turns, chat, sorted(self.variables.items())]
        return [self.turns, *((m["role"], m["content"]) for m in chat[:-1])]


def sequence_id(prompt_id: str, turn: int) -> str:
    """Keys a turn's draws. A run and a trace must agree on it."""
    return f"{prompt_id}/{turn}"


def plain_name(name: object) -> str:
    return _plain(str(name))


@lru_cache(maxsize=1024)  # every row has the same few
def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@dataclass(frozen=True)
class Columns:
    chosen: str | None = None  # holds the prompts; by default one of the usual names does
    ignored: Collection[str] = ()  # the plain names of fields to leave out
    template: str | None = None  # wraps each first turn; see PLACE
    folder: Path = Path()  # images' paths start here
    unread: dict[str, None] = field(default_factory=dict)  # an ordered set, filled as rows are read

    def __post_init__(self) -> None:
        if self.template is not None and not PLACE.search(self.template):
            raise SpecdecError("data.template has no {prompt}. Put that where each prompt goes.")

    def are_among(self, names: Iterable[str]) -> bool:
        return bool(self.group(set(map(plain_name, names))))

    def group(self, names: set[str]) -> tuple[str, ...]:
        groups = PROMPT_FIELDS if self.chosen is None else [(plain_name(self.chosen),)]
        return next((group for group in groups if names.intersection(group)), ())

    def worth_reading(self, names: list[str]) -> list[str]:
        """The columns that a prompt can use. If none holds prompts, all, for the error to list."""
        group = self.group(set(map(plain_name, names)))
        wanted = {*group, *FURTHER_FIELDS, *self.places}.difference(self.ignored)
        return [name for name in names if not group or plain_name(name) in wanted]

    def read_from(self, schema: "pa.Schema") -> list[str]:
        """The columns of a table that are worth reading. Any others with text are noted."""
        names = self.worth_reading(schema.names)
        texts = {c.name: c.name for c in schema if c.name not in names and "string" in str(c.type)}
        self.note_unread(self.fields_of(texts))
        return names

    @cached_property
    def places(self) -> list[str]:
        """The fields that the template has a place for."""
        return [plain_name(name) for name in PLACE.findall(self.template or "") if name]

    def fields_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        named = ((plain_name(name), value) for name, value in row.items() if value is not None)
        return {name: value for name, value in named if name not in self.ignored}

    def note_unread(self, fields: Mapping[str, Any], owner: str = "") -> None:
        self.unread.update({owner + repr(k[:40]): None for k, v in fields.items() if _has_text(v)})


def _has_text(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(item) for key, item in value.items() if item is not None}
        return list(map(bare, value)) if isinstance(value, list) else value

    return {name: bare(value) for name, value in row.items()}


@dataclass
class Unusable:
    """Counts the rows that give no prompt, and names the first few."""

    count: int = 0
    names: list[str] = field(default_factory=list)
    first_cause: str = ""

    def add(self, name: str, cause: object) -> None:
        self.count += 1
        self.first_cause = self.first_cause or str(cause)
        if self.count <= MAX_NAMED:
            self.names.append(name)

    def settle(self, usable: int, skip: bool) -> None:
        """Refuses them, or says that they are left out."""
        if not self.count:
            return
        total = self.count + usable
        more = " and more" if self.count > MAX_NAMED else ""
        which = f"{self.count:,} of {total:,} rows ({', '.join(self.names)}{more})"
        if not usable:
            others = f" None of the {total:,} rows is usable." if total > 1 else ""
            raise SpecdecError(self.first_cause + others)
        if not skip:
            raise SpecdecError(f"{self.first_cause} data.skip_unusable=true leaves out {which}.")
        log.warning("Left out %s as unusable. The first: %s", which, self.first_cause)


def check_count(rows: int, source: object) -> None:
    if rows > MAX_ROWS:
        raise SpecdecError(f"{source} has over {MAX_ROWS:,} rows. Take a sample of it.")


def limited(rows: Iterable[Row], source: object) -> Iterator[Row]:
    """Passes rows on, up to limits on their count and text, which a size on disk may not bound."""
    size = 0
    for count, (row, where) in enumerate(rows, start=1):
        check_count(count, source)
        size += sum(len(str(value)) for value in row.values())
        if size > 2 * MAX_BYTES:
            raise SpecdecError(f"{source} holds over {MAX_BYTES >> 19} MB of text. Take a sample.")
        yield row, where
