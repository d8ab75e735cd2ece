"""The page's prompts, each with every method's speed-up and answer."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from specdec.analysis.methods import Method
from specdec.analysis.records import json_lines, naming_damage
from specdec.analysis.speedups import ARMS, timed_amounts
from specdec.store.kinds import GENERATIONS, PROMPTS, TOKENS

# These bound the page's size. Past them it keeps the slowest and the fastest prompts.
MAX_PROMPTS, MAX_TOKENS = 2000, 500_000
MAX_CHARACTERS = 4000  # a longer message is cut
KEY = ["prompt_hash", "prompt_id", "turn"]

Key = tuple[str, str, int]


class Token(NamedTuple):
    text: str
    classes: str  # its kind, and how to mark it if it has no ink
    proposed: str | None  # the rest of the draft that it replaced
    note: str  # from tokens.parquet


@dataclass
class Answer:
    speedup: float
    tokens_per_round: float
    tokens: list[Token] = field(default_factory=list)
    text: str = ""  # stands for the tokens, where a run did not keep their kinds
    remarks: list[str] = field(default_factory=list)


@dataclass
class Prompt:
    number: int  # its place in the run, from 1
    id: str
    turn: int
    task: str
    answers: list[Answer | None]  # by method
    has_room: bool  # whether the page holds its answers' text
    text: str | None = None  # None if the records lack it
    opening: list[tuple[str, str]] = field(default_factory=list)  # each message's role and text
    images: int = 0


def find_prompts(methods: Sequence[Method]) -> tuple[list[Prompt], int]:
    """Those that fit the page, the first method's slowest first, and how many there are in all."""
    totals = [_totals(method) for method in methods]
    everything = pd.concat(totals).groupby(level=KEY, sort=False)
    frame = everything.agg(task=("task", "first"), size=("size", "sum"))
    frame = frame.assign(number=np.arange(len(frame)) + 1, speedup=totals[0].speedup)
    frame = frame.sort_values("speedup", kind="stable")
    places = np.arange(len(frame))
    extremes = frame.iloc[np.argsort(np.minimum(places, places[::-1]), kind="stable")][:MAX_PROMPTS]
    extremes["has_room"] = extremes["size"].cumsum().shift(fill_value=0) < MAX_TOKENS

    figures = [total[["speedup", "tokens_per_round"]].to_dict("index") for total in totals]
    prompts: dict[Any, Prompt] = {}
    for key, row in extremes.sort_values(["speedup", "number"]).to_dict("index").items():
        answers = [Answer(**by_key[key]) if key in by_key else None for by_key in figures]
        _, id, turn = key
        prompts[key] = Prompt(row["number"], id, turn, row["task"], answers, row["has_room"])
    roomy = {key: prompt for key, prompt in prompts.items() if prompt.has_room}
    unread = set(prompts)
    for place, method in enumerate(methods):
        for run in method.runs.drop_duplicates("prompt_hash").to_dict("records"):
            with naming_damage(folder := Path(run["folder"])):
                _read_answers(folder, run["prompt_hash"], roomy, place)
                if unread and (folder / PROMPTS).exists():
                    unread -= set(_read_prompts(folder, run["prompt_hash"], prompts))
    return list(prompts.values()), len(frame)


def _totals(method: Method) -> pd.DataFrame:
    """A row for each prompt and turn, pooled over the method's seeds and repeats."""
    g = method.generations
    names = "tokens", "seconds", "plain_tokens", "plain_seconds"
    amounts = dict(zip(names, chain(*(timed_amounts(g, arm) for arm in ARMS)), strict=True))
    by_prompt = g.assign(**amounts, free=g.emitted - g.forced).groupby(KEY, sort=False)
    sums = by_prompt[[*names, "free", "rounds"]].sum().replace(0, np.nan)
    return pd.DataFrame(
        {
            "speedup": sums.tokens / sums.seconds / (sums.plain_tokens / sums.plain_seconds),
            "tokens_per_round": sums.free / sums.rounds,
            "task": by_prompt.task.first(),
            "size": by_prompt.new_tokens.first(),
        }
    )


def _read_prompts(folder: Path, prompt_hash: str, prompts: Mapping[Key, Prompt]) -> Iterator[Key]:
    for line in json_lines(folder / PROMPTS):
        for turn, text in enumerate(line["turns"]):
            if prompt := prompts.get(key := (prompt_hash, line["prompt_id"], turn)):
                prompt.text, prompt.images = _abridged(text), line["images"]
                opening = line["opening"] if turn == 0 else ()
                prompt.opening = [(m["role"], _abridged(m["content"] or "")) for m in opening]
                yield key


def _read_answers(
    folder: Path, prompt_hash: str, prompts: Mapping[Key, Prompt], place: int
) -> None:
    notes = _notes(folder, {prompt.id for prompt in prompts.values()})
    for line in json_lines(folder / GENERATIONS):
        name = line["prompt_id"], line["turn"]
        if (prompt := prompts.get((prompt_hash, *name))) and (answer := prompt.answers[place]):
            answer.tokens = [
                _token(*piece, note=notes[name].get(position, ""))
                for position, piece in enumerate(line.get("pieces") or ())
            ]
            answer.text = "" if answer.tokens else line.get("text", "")
            if line.get("correct") is not None:
                answer.remarks.append("right" if line["correct"] else "wrong")
            if fork := line["divergence"]:
                answer.remarks.append(f"leaves plain decoding at token {fork['position']}")


def _notes(folder: Path, ids: Collection[str]) -> Mapping[tuple[str, int], dict[int, str]]:
    """By prompt and position: what tokens.parquet has on each token, if the run kept it."""
    notes: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    if (folder / TOKENS).exists():
        tokens = pd.read_parquet(folder / TOKENS, filters=[("prompt_id", "in", list(ids))])
        for r in tokens.to_dict("records"):
            note = f"Target's entropy {r['target_entropy']:.2f}."
            if pd.notna(r["draft_confidence"]):
                note = f"Drafter's confidence {r['draft_confidence']:.2f}. {note}"
            notes[r["prompt_id"], r["turn"]][r["position"]] = note
    return notes


def _token(text: str, kind: str, proposed: str | None = None, *, note: str) -> Token:
    # Release 0.2 called the token after a tree's short branch corrected.
    kind = "plain" if kind == "corrected" and proposed is None else kind
    return Token(text, f"{kind} {_mark(text)}".strip(), proposed, note)


@functools.lru_cache(maxsize=1 << 16)
def _mark(text: str) -> str:
    """The class that gives a token a width, if it would have none."""
    if text.startswith(("\n", "\r")):
        return "line-end"
    has_width = any(unicodedata.category(c)[0] not in "CM" or c == "\t" for c in text)
    return "" if has_width else "unseen"


def _abridged(text: str) -> str:
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters are left out]\n\n{text[-half:]}"
