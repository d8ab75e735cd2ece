"""Whether an answer states a reference: a choice's letter, a mathematical value, or some words."""

import re
import threading
import unicodedata
from collections.abc import Sequence

TIMEOUT_SECONDS = 5  # sympy gets this long for each answer
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")  # with three digits after it, it marks thousands
# It has a LaTeX command, or else no word and some sign of mathematics.
MATHS = re.compile(r".*\\[A-Za-z].*|(?!.*[^\W\d]{2})(?=.*[\d^+]).*", re.DOTALL)
ANSWER_IS = re.compile(r"answer(?: is:?|\W{0,2}:)", re.IGNORECASE)
BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
LATEX_STYLE = re.compile(r"\\(?:text\w*|math\w+)")
LISTED_CHOICE = re.compile(r"^\(?([A-Z])[.):] +(.+)$", re.MULTILINE)
# "A" and "I" before a word are words themselves, unless that word says something of a choice.
LETTER = re.compile(r"(?<![\w'.-])(?![AI] (?!is\b|or\b|and\b)[a-z])([A-Z])(?![\w'-])")
ARTICLES, DENIALS, YES_OR_NO = {"a", "an", "the"}, {"not", "never", "nor"}, {"yes", "no"}


def matches(answer: str, references: Sequence[str], question: str = "") -> bool:
    """`answer` is the output without its reasoning."""
    answer, question = _normal(answer), _normal(question)
    return any(_matches(answer, _normal(reference), question) for reference in references)


def _matches(answer: str, reference: str, question: str) -> bool:
    if re.fullmatch(r"[A-Z]|\([A-Z]\)", reference):
        return _chosen(_conclusion(answer), question) == reference.strip("()")
    if MATHS.fullmatch(reference):
        return _has_value(answer, reference, question)
    return _has_words(_conclusion(answer), reference, question)


def _conclusion(answer: str) -> str:
    """What is in the last box, or else what follows the last "answer is", or else all of it."""
    stated = BOXED.findall(answer) or ANSWER_IS.split(answer)
    return LATEX_STYLE.sub("", stated[-1]).strip()


def _chosen(conclusion: str, question: str) -> str | None:
    """The one choice that the first sentence names, by its letter or its text, or else the last."""
    sentences, choices = _sentences(conclusion), dict(LISTED_CHOICE.findall(question))
    for sentence in (sentences[0], sentences[-1]):
        letters = {x for x in LETTER.findall(sentence) if x in choices or not choices}
        named = letters or {x for x, text in choices.items() if _has_words(sentence, text, "")}
        if len(named) == 1:
            return named.pop()
    return None


def _has_value(answer: str, reference: str, question: str) -> bool:
    """math-verify takes the stated answer, or else the last expression. But a last sentence may end
    on a number from the question, so its only new number after any equals sign counts too."""
    import math_verify  # it loads sympy, in about a second

    value = reference.strip("$€£% ")
    if DECIMAL_COMMA.fullmatch(value):
        value, answer = value.replace(",", "."), re.sub(r"(?<=\d),(?=\d)", ".", answer)
    candidates = [answer]
    if not (BOXED.search(answer) or ANSWER_IS.search(answer)):
        result = _sentences(answer)[-1].rpartition("=")[2]
        new = set(NUMBER.findall(result)) - set(NUMBER.findall(question))
        if len(new) == 1:
            candidates.append(new.pop())
    if MATHS.fullmatch(bare := _conclusion(answer).rstrip(".")) and "$" not in bare:
        candidates.append(f"${bare}$")  # LaTeX with no marks round it
    # Its time limit is a signal, which only the main thread may set.
    seconds = TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    gold = math_verify.parse(f"${value}$", parsing_timeout=seconds)
    parsed = (math_verify.parse(text, parsing_timeout=seconds) for text in candidates)
    return any(math_verify.verify(gold, stated, timeout_seconds=seconds) for stated in parsed)


def _has_words(text: str, reference: str, question: str) -> bool:
    """Whether the reference's words stand together in the text, with no denial just before them.

    A question that offers alternatives is often repeated, so then only the last sentence counts.
    """
    wanted = _words(reference)
    if set(wanted) <= YES_OR_NO:
        return [word for word in _words(text) if word in YES_OR_NO][:1] == wanted
    if _starts(_words(question), wanted):
        text = _sentences(text)[-1]
    words = _words(text)
    return any(start == 0 or words[start - 1] not in DENIALS for start in _starts(words, wanted))


def _starts(words: list[str], wanted: list[str]) -> list[int]:
    return [i for i in range(len(words)) if words[i : i + len(wanted)] == wanted]


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=\w\w[.!?])\s+|(?<=\d[.!?])\s+|\n+", text.strip())


def _normal(text: str) -> str:
    text = re.sub(r"(?<=\d)\\[,!](?=\d{3})", "", text)  # LaTeX's thin space, between thousands
    text = re.sub("[\N{SUPERSCRIPT TWO}\N{SUPERSCRIPT THREE}]", r"^\g<0>", text)
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()


def _words(text: str) -> list[str]:
    """Without case, punctuation or articles, as in SQuAD's measure, unless nothing else is left.

    Chinese and Japanese have no spaces, so each of their characters is a word.
    """
    plain = re.sub(r"'s\b|(?<=\w)['.](?=[^\W\d])", "", text.casefold().replace("\u2019", "'"))
    words = re.findall(r"[\u3040-\u9fff]|\d+(?:[.,/:]\d+)*|[^\W\d_\u3040-\u9fff]+", plain)
    return [word for word in words if word not in ARTICLES] or text.casefold().split()
