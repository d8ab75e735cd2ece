"""Reads prompts from JSON Lines or a JSON array, and picks among them."""

import hashlib
import json
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
MOST_BYTES = 256 << 20
ID_FIELDS = ("prompt_id", "question_id", "task_id", "id")
PROMPT_FIELDS = ("prompt", "turns"), ("question", "instruction")  # the first pair wins


@dataclass(frozen=True)
class Conversation:
    prompt_id: str
    category: str
    turns: tuple[str, ...]  # the user's messages


def read_prompts(path: str | os.PathLike[str] | None = None) -> list[Conversation]:
    """Each row is an object with one of `PROMPT_FIELDS`. No path reads the built-in prompts."""
    path = BUILT_IN if path is None else Path(os.path.expanduser(path))
    conversations = []
    uses: Counter[str] = Counter()
    for row, where in _rows(path):
        conversation = _parse(row, where)
        # Ids key the draws and the bootstrap, so repeats must differ.
        name = conversation.prompt_id
        uses[name] += 1
        unique = name if uses[name] == 1 else f"{name}#{uses[name]}"
        conversations.append(replace(conversation, prompt_id=unique))
    if not conversations:
        raise SpecdecError(f'{path} has no prompts. Write one a line, as in {{"prompt": "Hi"}}.')
    return conversations


def select_prompts(
    conversations: Sequence[Conversation],
    categories: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
) -> list[Conversation]:
    """A seeded sample in which each category has its share. It keeps the file's order."""
    groups = defaultdict(list)
    for index, conversation in enumerate(conversations):
        groups[conversation.category].append(index)
    if missing := [name for name in categories if name not in groups]:
        known = ", ".join(sorted(filter(None, groups))[:20]) or "none"
        raise SpecdecError(
            f"No prompt has the category {missing[0]!r}. Check data.path, or choose from: {known}."
        )
    rng, ranked = random.Random(seed), []
    for name in sorted(set(categories) or groups):
        group, offset = rng.sample(groups[name], len(groups[name])), rng.random()
        ranked += [((rank + offset) / len(group), index) for rank, index in enumerate(group)]
    return [conversations[i] for i in sorted(index for _, index in sorted(ranked)[:limit])]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            too_big = os.fstat(file.fileno()).st_size > MOST_BYTES
            data = b"" if too_big else file.read(MOST_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise SpecdecError(f"Cannot read {path}: {error.strerror}. Check data.path.") from error
    if too_big or len(data) > MOST_BYTES:
        raise SpecdecError(f"{path} is over {MOST_BYTES >> 20} MB. Split it, or take a sample.")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252, unless some of the file is plainly UTF-8 or UTF-16 and so is damaged.
        if encoding == "utf-8" and data.decode(errors="ignore").isascii():
            return data.decode("cp1252", errors="replace")
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecdecError(f"{path}, line {line} is not {encoding}. Save it as UTF-8.") from error


def _rows(path: Path) -> Iterator[tuple[object, str]]:
    """Each with its place in the file."""
    text = _read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip().startswith("["):
        for number, row in enumerate(_decode(text, str(path), "Write one array of objects."), 1):
            yield row, f"{path}, item {number}"
        return
    # Not splitlines(): JSON strings may hold characters that it takes for line ends.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            where = f"{path}, line {number}"
            yield _decode(line, where, "Write one object a line."), where


def _decode(text: str, where: str, advice: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = first_line(error) if "\n" in text else getattr(error, "msg", first_line(error))
        raise SpecdecError(f"{where} is not JSON ({cause}). {advice}") from error


def _parse(row: object, where: str) -> Conversation:
    if not isinstance(row, dict):
        raise SpecdecError(f'{where} is not an object. Write one a line, as in {{"prompt": "Hi"}}.')
    fields: dict[str, Any] = {k.strip().lower(): v for k, v in row.items() if v is not None}
    keys = {key.strip().lower() for key in row}
    names = next((names for names in PROMPT_FIELDS if keys.intersection(names)), ())
    given = [fields[name] for name in names if name in fields] or [""] * bool(names)  # or null
    if len(given) != 1:
        has = ", ".join(map(repr, list(row)[:8])) or "no fields"
        raise SpecdecError(
            f'{where} needs either "prompt", "turns", "question" or "instruction", but has {has}.'
        )
    extra = str(fields.get("input", "")) if "instruction" in names else ""
    if extra.strip() and isinstance(given[0], str) and given[0].strip():
        given = [f"{given[0]}\n\n{extra}"]
    turns = given[0] if isinstance(given[0], list) else given
    if not all(isinstance(turn, str) for turn in turns):
        raise SpecdecError(
            f"{where} has a prompt that is not text. Give a string, or a list of them."
        )
    if not turns or not all(turn.strip() for turn in turns):
        raise SpecdecError(f"{where} has an empty prompt. Fill it in, or remove the line.")

    name = next((fields[field] for field in ID_FIELDS if field in fields), None)
    if name is None:  # from the text, so that it survives a reordering of the file
        name = hashlib.sha256(json.dumps(turns).encode()).hexdigest()[:12]
    elif isinstance(name, float) and name.is_integer():  # as a spreadsheet saves 12
        name = int(name)
    category = str(fields.get("category", "")).strip()
    conversation = Conversation(str(name).strip(), category, tuple(turns))
    try:
        "".join([conversation.prompt_id, conversation.category, *turns]).encode()
    except UnicodeEncodeError:
        raise SpecdecError(f"{where} has half of a \\u surrogate pair. Remove it.") from None
    return conversation
