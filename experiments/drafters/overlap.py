"""Drops prompts that repeat each other, or that overlap with an evaluation set."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

RUN = 8  # words in a row


class Sieve:
    def __init__(self, evaluation: Iterable[str]) -> None:
        self._reserved = {run for text in evaluation for run in _runs(_words(text))}
        self._seen: set[tuple[str, ...]] = set()
        self.dropped: Counter[str] = Counter()

    def keeps(self, prompt: Any) -> bool:
        """`prompt` is text or chat messages. It is remembered."""
        texts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
        turns = list(map(_words, texts))
        whole = sum(turns, ())
        faults = {
            "too short": min(map(len, turns)) < 3,
            "repeats": whole in self._seen,
            "overlaps": any(run in self._reserved for words in turns for run in _runs(words)),
        }
        self._seen.add(whole)
        self.dropped.update(fault for fault, holds in faults.items() if holds)
        return not any(faults.values())


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def _runs(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """A shorter text is one run."""
    return (words[i : i + RUN] for i in range(max(1, len(words) - RUN + 1)))
