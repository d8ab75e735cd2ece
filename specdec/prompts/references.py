"""Finds a data set's own answers, where they are exact ones that an output could state."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from specdec.prompts.rows import ANSWER_FIELDS, Conversation

MAX_WORDS = 8  # past this it is a model answer, which no text would equal
MAX_CHARACTERS = 200
MIN_EXACT_SHARE = 0.9  # so many of the rows with an answer must have an exact one
# A word, which a LaTeX command is not. In Chinese and Japanese, any two characters count as one.
WORD = re.compile(r"[\u3040-\u9fff]{2}|(?<![\\\w])[^\W\d]{2,}")
NUMBER = re.compile(r"-?\d+")


def take_references(fields: dict[str, Any], has_choices: bool) -> tuple[str, ...]:
    """Pops the first field that has answers. In a worked solution, the answer follows ####."""
    for name in filter(fields.__contains__, ANSWER_FIELDS):
        answers = [text.rpartition("####")[2].strip() for text in _texts(fields[name])]
        # Beside choices a number may count them from 0 or from 1, or be one of them.
        if any(answers) and not (has_choices and any(map(NUMBER.fullmatch, answers))):
            del fields[name]
            return tuple(filter(None, answers))
    return ()


def with_exact_references(prompts: list[Conversation]) -> list[Conversation]:
    """Keeps the short answers. Where many of a category's rows have none, as translations do, the
    few short ones are no more exact than the rest, so all are dropped."""
    answered = Counter(prompt.category for prompt in prompts if prompt.references)
    exact = Counter(p.category for p in prompts if any(map(_is_exact, p.references)))

    def narrowed(prompt: Conversation) -> Conversation:
        is_scored = exact[prompt.category] >= MIN_EXACT_SHARE * answered[prompt.category]
        kept = tuple(filter(_is_exact, prompt.references)) if is_scored else ()
        return prompt if kept == prompt.references else replace(prompt, references=kept)

    return list(map(narrowed, prompts))


def _is_exact(answer: str) -> bool:
    return len(WORD.findall(answer)) <= MAX_WORDS and len(answer) <= MAX_CHARACTERS


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):  # as SQuAD has them
        return _texts(value.get("text"))
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [str(value)] if isinstance(value, str | int | float) else []
