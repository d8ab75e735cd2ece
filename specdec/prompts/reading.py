"""Reads prompts from a file or a data set, and picks among them."""

import logging
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, check_integer
from specdec.prompts.data_sets import data_set_rows
from specdec.prompts.fields import parse_row
from specdec.prompts.files import file_rows
from specdec.prompts.references import with_exact_references
from specdec.prompts.rows import Columns, Conversation, Row, Unusable, plain_name

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
MAX_FIELDS_NAMED = 30


class Prompts(list[Conversation]):
    """What `read_prompts` gives. It knows its source, so that a run's config can name that."""

    def __init__(self, conversations: Iterable[Conversation], source: dict[str, Any]) -> None:
        super().__init__(conversations)
        self.source, self.as_read = source, list(self)


def read_prompts(
    path: str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    categories: str | Sequence[str] = (),
    seed: int = 0,
    name: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    template: str | None = None,
    ignore: str | Sequence[str] = (),
    skip_unusable: bool = False,
    encoding: str | None = None,
) -> Prompts:
    """From a file or a data set's folder, or else the hub's `name`, or else the built-in ones.

    The arguments are the `data.` options of docs/prompts.md. `limit` takes a sample.
    """
    categories, ignore = _as_list(categories), _as_list(ignore)
    source = dict(locals())
    if limit is not None:
        check_integer("limit", limit, 1)
    if path is None and name is None:
        ignore = [*ignore, "source"]  # the built-in prompts' credit
    place = Path(os.path.expanduser(path or ""))
    folder = place if place.is_dir() else place.parent
    columns = Columns(column, set(map(plain_name, ignore)), template, folder)
    rows, origin = _find_rows(
        None if path is None else place, name, subset, split, columns, encoding
    )
    conversations = _conversations(rows, origin, columns, skip_unusable)
    return Prompts(select_prompts(conversations, categories, limit, seed), source)


def source_of(prompts: object) -> dict[str, Any] | None:
    """The arguments that read exactly these prompts, if they are known."""
    return prompts.source if isinstance(prompts, Prompts) and prompts == prompts.as_read else None


def as_conversations(prompts: Iterable[Any], variables: Mapping[str, Any]) -> list[Conversation]:
    """Takes what `read_prompts` gives, or texts, chats and rows as a file would hold them.

    Each gets the chat template's `variables`, so that the prompts' hash covers those.
    """
    if isinstance(prompts, str | os.PathLike | Mapping) or not (prompts := list(prompts)):
        raise SpecdecError(
            "Give a list of prompts, or what specdec.read_prompts reads from a file."
        )
    if not all(isinstance(prompt, Conversation) for prompt in prompts):
        rows = [prompt if isinstance(prompt, dict) else {"prompt": prompt} for prompt in prompts]
        places = (f"prompts[{index}]" for index in range(len(rows)))
        prompts = _conversations(zip(rows, places, strict=True), "prompts", Columns(), skip=False)
    prompt_id, uses = Counter(prompt.prompt_id for prompt in prompts).most_common(1)[0]
    if uses > 1:
        raise SpecdecError(f"Several prompts have the id {prompt_id!r}. Give each its own.")
    return [replace(prompt, variables={**prompt.variables, **variables}) for prompt in prompts]


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _find_rows(
    path: Path | None,
    name: str | None,
    subset: str | None,
    split: str | None,
    columns: Columns,
    encoding: str | None,
) -> tuple[Iterable[Row], object]:
    """The rows, and what to call their source in a message."""
    if path is None and name is not None:
        return data_set_rows(name, subset, split, columns), name
    path = path or BUILT_IN
    if path.is_dir():
        return data_set_rows(str(path), subset, split, columns), path
    if split is not None and "[" in split:
        raise SpecdecError(f"{path} is a file, so it has no splits to slice. Use data.limit.")
    return file_rows(path, columns, encoding), path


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
        names = ", ".join(unread[:MAX_FIELDS_NAMED])
        if len(unread) > MAX_FIELDS_NAMED:
            names += " and more"
        log.warning(
            "Not in the prompts: %s. To add a field, put {row.NAME} in data.template.", names
        )
    return with_exact_references(conversations)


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
