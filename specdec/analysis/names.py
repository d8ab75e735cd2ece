"""What methods are called: a name for tables, a group, and the whole set-up for a note."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from specdec.analysis.settings import MADE_FROM, Settings, changes_plain
from specdec.options.schema import CLASS_GROUPS

# The names that their papers use. Any other drafter keeps the name that it gave itself.
SPELLINGS = {
    "none": "No drafter",
    "ngram": "N-gram",
    "suffix": "Suffix",
    "recycling": "Token recycling",
    "skip": "Layer skipping",
    "synthetic": "Synthetic",
    "assistant": "Assistant",
    "mtp": "MTP",
    "dflash": "DFlash",
    "dflash2": "DFlash2",
    "dspark": "DSpark",
    "eagle3": "EAGLE-3",
    "peagle": "P-EAGLE",
    "medusa": "Medusa",
    "hydra": "Hydra",
    "domino": "Domino",
    "lookahead": "Lookahead",
    "rest": "REST",
    "sparse": "Sparse cache",
}
SHORT_KEYS = {
    "sampling.": "",
    "target.": "",
    "chat.template_kwargs.": "",
    "drafter.acceptance": "acceptance",
}
NOT_OPTIONS = {"name", "flags", "revision", *CLASS_GROUPS, *MADE_FROM}


def drafter_title(settings: Mapping[Any, Any]) -> str:
    """Such as "MTP" or "N-gram + small model", from the name that the drafter recorded."""
    has_model = any("ModelDrafter" in str(value) for value in settings.values())

    def spelled(part: str, is_first: bool) -> str:
        kind = re.split("[ ,]", part)[0]
        if kind in SPELLINGS:
            return SPELLINGS[kind]
        if has_model and " " in part:  # its folder and its weights
            return "Small model" if is_first else "small model"
        return part

    parts = re.split(r", or | \+ ", settings["drafter"])
    return " + ".join(spelled(part, not number) for number, part in enumerate(parts))


def group_titles(methods: Sequence[Settings]) -> list[str]:
    """What tells each one's plain decoding from the others', such as its target or temperature."""
    keys = sorted(_group_keys(methods), key=lambda key: (key != "model", key))
    differing = [key for key in keys if len({method.get(key) for method in methods}) > 1]

    def words(key: str, value: object) -> str:
        short = "T" if key == "sampling.temperature" else _short(key)
        return str(value) if key == "model" else f"{short}={'none' if value is None else value}"

    return [", ".join(words(key, method.get(key)) for key in differing) for method in methods]


def method_names(methods: Sequence[Settings], groups: Sequence[str]) -> list[str]:
    """Each has the user's name or its drafter's, and only what tells it from its namesakes."""
    titles = list(map(drafter_title, methods))
    names = [method.get("name", title) for method, title in zip(methods, titles, strict=True)]
    names = _told_apart(names, titles, groups)
    options = sorted(_keys(methods) - NOT_OPTIONS - _group_keys(methods))
    for key in ("gate", "accept", *options, "drafter", *MADE_FROM):
        # Each target has drafters of its own, which go by one name.
        is_per_target = key.startswith("drafter") or key in MADE_FROM
        names = _told_apart(names, _words(key, methods), groups if is_per_target else None)
    return _numbered(map(_flagged, names, methods), groups)


def labels(methods: Sequence[Settings], names: Sequence[str], groups: Sequence[str]) -> list[str]:
    """Each one's name, with its group unless the user's name for it is enough."""
    counts = Counter(names)
    return [
        f"{name}, {group}" if group and (counts[name] > 1 or "name" not in method) else name
        for method, name, group in zip(methods, names, groups, strict=True)
    ]


def setups(methods: Sequence[Settings]) -> list[str]:
    """Each one's drafter, gate and rule as recorded, and every option in which it differs."""

    def peers(key: str, method: Settings) -> Hashable:
        """The options of a drafter, a gate or a rule count only against the same one's."""
        group = key.partition(".")[0]
        return key, method[group] if group in CLASS_GROUPS else None

    options, values = sorted(_keys(methods) - NOT_OPTIONS), defaultdict(set)
    for method in methods:
        for key in options:
            values[peers(key, method)].add(method.get(key))
    texts = []
    for method in methods:
        parts = [method[key] for key in CLASS_GROUPS if method[key] not in (None, "match")]
        differing = (k for k in options if k in method and len(values[peers(k, method)]) > 1)
        parts += [f"{_short(key)}={method[key]}" for key in differing]
        texts.append(_flagged(", ".join(parts), method))
    for key in MADE_FROM:
        texts = _told_apart(texts, _words(key, methods), None)
    return _numbered(texts, [""] * len(texts))


def details(methods: Sequence[Settings]) -> list[str]:
    """As `setups`, without what sets a group apart, so that namesakes in two groups read alike."""
    left_out = {"revision", *MADE_FROM, *_group_keys(methods)}
    keys = [frozenset(item for item in m.items() if item[0] not in left_out) for m in methods]
    distinct = list(dict.fromkeys(keys))
    texts = dict(zip(distinct, setups(list(map(dict, distinct))), strict=True))
    return [texts[key] for key in keys]


def rank(aliases: Iterable[str], order: Sequence[str]) -> int:
    """The place of the first alias that the order lists. One that it lacks comes last."""
    return next((order.index(alias) for alias in aliases if alias in order), len(order))


def short_paths(paths: Sequence[Any]) -> list[str]:
    """The shortest suffixes that tell the paths apart. A missing path gets an empty name."""
    parts = {path: Path(path).parts for path in paths if isinstance(path, str)}

    def suffixes(path: tuple[str, ...]) -> list[tuple[str, ...]]:
        return [path[-size:] for size in range(1, len(path) + 1)]

    counts = Counter(suffix for path in set(parts.values()) for suffix in suffixes(path))
    ends = {
        text: next((suffix for suffix in suffixes(path) if counts[suffix] == 1), path)
        for text, path in parts.items()
    }
    return [str(Path(*ends[path])) if ends.get(path) else "" for path in paths]


def _told_apart(
    names: Sequence[str], words: Sequence[str], groups: Sequence[str] | None
) -> list[str]:
    """Adds its word to each name whose bearers differ in their words, within any one group."""
    words_of = defaultdict(set)
    for name, word, group in zip(names, words, groups or [""] * len(names), strict=True):
        words_of[name, group].add(word)
    mixed = {name for (name, _), distinct in words_of.items() if len(distinct) > 1}
    return [
        f"{name}, {word}" if name in mixed and word else name
        for name, word in zip(names, words, strict=True)
    ]


def _words(key: str, methods: Sequence[Settings]) -> list[str]:
    """How each one's value of the setting reads in a name. A missing one goes unsaid."""
    values = [method.get(key) for method in methods]
    if key in MADE_FROM:
        return [f"{MADE_FROM[key]} {str(value or 'unknown')[:7]}" for value in values]
    if key in CLASS_GROUPS:
        return [value or "" for value in values]
    last = key.rpartition(".")[2]
    if last in ("path", "_target_"):
        return short_paths(values)
    shown = "drafter.weights" if last == "weights" else last  # beside the target's
    return ["" if value is None else f"{shown}={value}" for value in values]


def _numbered(texts: Iterable[str], groups: Sequence[str]) -> list[str]:
    pairs = list(zip(texts, groups, strict=True))
    totals, seen, numbered = Counter(pairs), Counter[tuple[str, str]](), []
    for pair in pairs:
        seen[pair] += 1
        numbered.append(f"{pair[0]} #{seen[pair]}" if totals[pair] > 1 else pair[0])
    return numbered


def _flagged(text: str, method: Settings) -> str:
    return f"{text} ({', '.join(method['flags'])})" if method["flags"] else text


def _keys(methods: Sequence[Settings]) -> set[str]:
    return {key for method in methods for key in method}


def _group_keys(methods: Sequence[Settings]) -> set[str]:
    return set(filter(changes_plain, _keys(methods) - NOT_OPTIONS))


def _short(key: str) -> str:
    for long, short in SHORT_KEYS.items():
        key = key.replace(long, short)
    return key
