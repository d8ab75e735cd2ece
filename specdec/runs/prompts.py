"""Reads prompts from a file or a data set, and picks among them."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.runs.data_sets import data_set_rows
from specdec.runs.prompt_files import file_rows
from specdec.runs.prompt_rows import Columns, Conversation, Row, parse_row

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


def read_prompts(
    path: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
) -> list[Conversation]:
    """From a file or a data set's folder, or else the hub's `name`, or else the built-in ones."""
    columns = Columns(column)
    if path is None and name is not None:
        return _conversations(data_set_rows(name, subset, split, columns), name, columns)
    path = BUILT_IN if path is None else Path(os.path.expanduser(path))
    if path.is_dir():
        return _conversations(data_set_rows(str(path), subset, split, columns), path, columns)
    if split is not None and "[" in split:
        raise SpecdecError(f"{path} is a file, so it has no splits to slice. Use data.limit.")
    return _conversations(file_rows(path, columns), path, columns)


def _conversations(rows: Iterable[Row], source: object, columns: Columns) -> list[Conversation]:
    conversations = []
    uses: Counter[str] = Counter()
    taken: set[str] = set()
    for row, where in rows:
        conversation = parse_row(row, where, columns)
        # Ids key the draws and the bootstrap, so repeats must differ.
        unique = name = conversation.prompt_id
        while unique in taken:
            uses[name] += 1
            unique = f"{name}#{uses[name] + 1}"
        taken.add(unique)
        conversations.append(replace(conversation, prompt_id=unique))
    if not conversations:
        raise SpecdecError(f'{source} has no prompts. Write one a line, as in {{"prompt": "Hi"}}.')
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
