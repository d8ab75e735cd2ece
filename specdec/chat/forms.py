"""Forms describe a model's markup, as in `<function={name}>`. They are written, read and, in a
grammar, enforced, so each piece of markup is stated once."""

import regex

FIELD = regex.compile(r"\{(name|key|index|id|type)\}")
FIELD_PATTERNS = {
    "name": r"""[^\s<>"'(){}\[\]]{1,256}""",
    "key": r'[^<>"\n]{1,256}',
    "index": r"[0-9]{1,4}",
    "id": r"[A-Za-z0-9]{9}",
    "type": r"[a-z]{4,7}",
}


def fill(form: str, **values: object) -> str:
    """Fields that are not given stay in the form."""
    return FIELD.sub(lambda field: str(values.get(field[1], field[0])), form)


def pattern(form: str) -> str:
    """A regular expression with a group for each field. Models vary in their spacing, so any
    whitespace may stand where the form has some, and between two tags."""
    pieces = []
    for number, part in enumerate(FIELD.split(form)):
        if number % 2:
            pieces.append(f"(?P<{part}>{FIELD_PATTERNS[part]})")
        else:
            words = regex.split(r"\s+", regex.sub(r"(?<=[>\]])(?=[<\[])", " ", part))
            pieces.append(r"\s*+".join(map(regex.escape, words)))
    return "".join(pieces)


def first_tag(form: str) -> str:
    """The marker that a form begins with, or "" if it begins with something else."""
    tag = regex.match(r"<[^<>\s{]+>?|\[\w+\]", form)
    return tag[0] if tag else ""
