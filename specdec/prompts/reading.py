"""Reads prompts from a file or a data set, and picks among them."""

import logging
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.prompts.data_sets import data_set_rows
from specdec.prompts.fields import parse_row
from specdec.prompts.files import file_rows
from specdec.prompts.rows import Columns, Conversation, Row, Unusable, plain_name

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
MAX_FIELDS_NAMED = 30


def read_prompts(
    path: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    template: str | None = None,
    ignore: Iterable[str] = (),
    skip_unusable: bool = False,
    encoding: str | None = None,
) -> list[Conversation]:
    """From a file or a data set's folder, or else the hub's `name`, or else the built-in ones."""
    if path is None and name is None:
        ignore = [*ignore, "source"]  # the built-in prompts' credit
    place = Path(os.path.expanduser(path or ""))
    folder = place if place.is_dir() else place.parent
    columns = Columns(column, set(map(plain_name, ignore)), template, folder)
    read = partial(_conversations, columns=columns, skip=skip_unusable)
    if path is None and name is not None:
        return read(data_set_rows(name, subset, split, columns), name)
    path = BUILT_IN if path is None else Path(os.path.expanduser(path))
    if path.is_dir():
        return read(data_set_rows(str(path), subset, split, columns), path)
    if split is not None and "[" in split:
        raise SpecdecError(f"{path} is a file, so it has no splits to slice. Use data.limit.")
    return read(file_rows(path, columns, encoding), path)


def _conversations(
    rows: Iterable[Row], source: object, columns: Columns, skip: bool
) -> list[Conversation]:
    conversations, unusable = [], Unusable()
    uses: Counter[str] = Counter()
    taken: set[str] = set()
    for row, where in rows:
        try:
            conversation = parse_row(row, where, columns)
        except SpecdecError as error:
            unusable.add(where.removeprefix(f"{source}, "), error)
            continue
        # Ids key the draws and the records, so repeats must differ.
        unique = name = conversation.prompt_id
        while unique in taken:
            uses[name] += 1
            unique = f"{name}#{uses[name] + 1}"
        taken.add(unique)
        conversations.append(
            conversation if unique == name else replace(conversation, prompt_id=unique)
        )
    unusable.settle(len(conversations), skip)
    if not conversations:
        raise SpecdecError(f'{source} has no prompts. Write one a line, as in {{"prompt": "Hi"}}.')
    if unread := list(columns.unread):
        names = ", ".join(unread[:MAX_FIELDS_NAMED]) + " and more" * (
            len(unread) > MAX_FIELDS_NAMED
        )
        log.warning(
            "Not in the prompts: %s. To add a field, put {row.NAME} in data.template.", names
        )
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
