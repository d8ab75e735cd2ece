"""A data set's own answers, and whether a text is an exact match of one."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from specdec.prompts.rows import ANSWER_FIELDS

MAX_WORDS = 8  # past this it is a model answer, which no text would equal
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")  # with three digits after it, it marks thousands
ANSWER_IS = re.compile(r"answer(?: is:?|:)", re.I)


def take_references(fields: dict[str, Any], has_choices: bool) -> tuple[str, ...]:
    """Pops the first field with short answers. In a worked solution, the answer follows ####."""
    for name in filter(fields.__contains__, ANSWER_FIELDS):
        found = tuple(text.rpartition("####")[2].strip() for text in _texts(fields[name]))
        # Beside choices a number may count them from 0 or from 1, or be one of them.
        is_unclear = has_choices and any(map(NUMBER.fullmatch, found))
        if (
            found
            and not is_unclear
            and all(0 < len(answer.split()) <= MAX_WORDS for answer in found)
        ):
            del fields[name]
            return found
    return ()


def matches(text: str, references: Sequence[str]) -> bool:
    return any(_matches(_normal(text), _normal(reference)) for reference in references)


def _matches(text: str, reference: str) -> bool:
    number = reference.strip("$€£% ")
    if DECIMAL_COMMA.fullmatch(number):
        number, text = number.replace(",", "."), re.sub(r"(?<=\d),(?=\d)", ".", text)
    if NUMBER.fullmatch(number):
        return any(_value(last) == _value(number) for last in NUMBER.findall(text)[-1:])
    answer = ANSWER_IS.split(text)[-1].strip()
    if re.fullmatch("[A-Z]", reference):  # a choice, which the word "A" is not
        return bool(re.match(rf"\W*{reference}([^\w ]|$)", answer))
    return _words(answer) == _words(reference)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):  # as SQuAD has them
        return _texts(value.get("text"))
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [str(value)] if isinstance(value, str | int | float) else []


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _words(text: str) -> list[str]:
    """Without case, punctuation or articles, as in SQuAD's measure, unless nothing else is left."""
    # A mark between digits stays, or 1/2 would equal 12.
    words = re.sub(r"(?<!\d)[^\w\s]|[^\w\s](?!\d)", "", text.casefold()).split()
    return [word for word in words if word not in ("a", "an", "the")] or text.split()
