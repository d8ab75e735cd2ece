"""Why drafts fail: by cause, by the kind of token, and by its place in the answer."""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.records import json_lines, naming_damage
from specdec.report.markup import Table
from specdec.report.tables import number
from specdec.store.kinds import GENERATIONS, REJECTIONS

NEAR_TIE = math.log(2)  # the drafted token was at least half as likely as the target's own
HIGH_ENTROPY = 2.0  # nats: as unsure as between seven equal choices
CLASSES = ("Word start", "Inside a word", "Number", "Punctuation", "Space", "Other")
STARTS = (1, 8, 32, 128, 512)  # each range of positions begins at one


def lines_of(method: Method) -> Iterator[dict[str, Any]]:
    """Its generations with their text, which the frames leave out to save memory."""
    for folder in map(Path, method.runs.folder):
        with naming_damage(folder):
            yield from json_lines(folder / GENERATIONS)


def cause_table(methods: Sequence[Method]) -> Table | None:
    rows = []
    for method in methods:
        if (r := _explained(method)) is None:
            continue
        causes = pd.DataFrame(
            {
                "outside": ~r.in_vocabulary.astype("boolean"),
                "second": r.second_choice.astype("boolean"),
                "tie": r.logit_gap < NEAR_TIE,
                "unsure": r.entropy > HIGH_ENTROPY,
            }
        )
        # A rejection at which a cause could not be looked for is no evidence that it had none.
        known = causes.dropna(axis=1, how="all").dropna()
        shares = [*(causes[name].mean() for name in causes), 1 - known.any(axis=1).mean()]
        rows.append([method.label, f"{len(r):,}", *(number(share, ".0%") for share in shares)])
    header = ["Method", "Rejections", "Outside the vocabulary", "Second choice", "Near-tie"]
    header += ["High entropy", "None of these"]
    notes = [
        "From an untimed pass over a sample of the outputs. A rejection may have several causes.",
        "Second choice: the target's token was next on the drafter's list, so a tree would have "
        "had it. Near-tie: the target found the drafted token at least half as likely as its own. "
        f"High entropy: the target's was over {HIGH_ENTROPY:g} nats.",
    ]
    caption = "Why drafts were rejected."
    return Table("rejections", caption, [*header], rows, notes=notes) if rows else None


def class_table(methods: Sequence[Method]) -> Table | None:
    def kind(position: int, text: str) -> int:
        return CLASSES.index(token_class(text))

    caption = "The share of drafted tokens that were rejected, by the target's token."
    return _rates("rejections_by_class", caption, CLASSES, methods, kind)


def position_table(methods: Sequence[Method]) -> Table | None:
    def place(position: int, text: str) -> int:
        return bisect.bisect_right(STARTS, position) - 1

    names = [f"From token {start + 1}" for start in STARTS]
    caption = "The share of drafted tokens that were rejected, by their place in the answer."
    return _rates("rejections_by_position", caption, names, methods, place)


@functools.lru_cache(maxsize=1 << 16)
def token_class(text: str) -> str:
    """Part of a character has no text, and an end token has its name."""
    bare = text.strip()
    if not bare:
        return "Space" if text else "Other"
    if bare.isdigit():
        return "Number"
    if not any(map(str.isalnum, bare)):
        return "Punctuation"
    if bare.lstrip("'\N{RIGHT SINGLE QUOTATION MARK}").isalpha():
        return "Word start" if text[0].isspace() or text[0].isupper() else "Inside a word"
    return "Other"


def _explained(method: Method) -> pd.DataFrame | None:
    frames = []
    for folder in map(Path, method.runs.folder):
        with naming_damage(folder):
            frames += [pd.read_parquet(file) for file in folder.glob(REJECTIONS)]
    return pd.concat(frames, ignore_index=True) if frames else None


def _rates(
    name: str,
    caption: str,
    columns: Sequence[str],
    methods: Sequence[Method],
    column_of: Callable[[int, str], int],
) -> Table | None:
    counts = {}
    # A piece does not say whether it was drafted, or forced by a grammar.
    for method in (method for method in methods if not method.generations.forced.any()):
        tried, rejected = Counter[int](), Counter[int]()
        for line in lines_of(method):
            for position, (text, kind, *proposed) in enumerate(line.get("pieces", ())):
                if proposed or kind == "accepted":
                    tried[column := column_of(position, text)] += 1
                    rejected[column] += bool(proposed)
        if tried:
            counts[method.label] = {i: f"{rejected[i] / n:.0%} ({n:,})" for i, n in tried.items()}
    used = sorted({column for by_cause in counts.values() for column in by_cause})
    rows = [[label, *(by_cause.get(i, "-") for i in used)] for label, by_cause in counts.items()]
    header, note = (
        ["Method", *(columns[i] for i in used)],
        "In brackets, the tokens that were tried.",
    )
    return Table(name, caption, header, rows, notes=[note]) if rows else None
