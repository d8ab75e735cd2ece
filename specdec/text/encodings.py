"""From the bytes of a user's file to its text."""

import logging
from pathlib import Path

import chardet

log = logging.getLogger(__name__)

UNICODE = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
# What spreadsheets on Windows save. A longer list makes chardet misread short Western files.
CODE_PAGES = ("cp1252", "cp1251", "cp1253", "gb18030", "cp932", "cp949", "big5")
# A few Western letters can score highest as another script, but only this low.
MIN_CONFIDENCE = 0.05


def read_text(path: Path, most_bytes: int) -> str:
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)  # a pipe has no size
    if len(data) > most_bytes:
        raise ValueError(f"it is over {most_bytes >> 10:,} KB")
    return decode(data, path)


def decode(
    data: bytes, path: Path, encoding: str | None = None, advice: str = "save it as UTF-8"
) -> str:
    """`advice` says how to overrule the code page that is detected."""
    if encoding is None and _is_mostly_utf8(data):
        encoding = "utf-8"  # so a stray byte is refused, not read with all the rest as a code page
    if encoding is None:
        found = chardet.detect(
            data,
            max_bytes=len(data) + 1,
            include_encodings=UNICODE + CODE_PAGES,
            compat_names=False,
            no_match_encoding=None,
        )
        if (encoding := found["encoding"]) is None:
            raise ValueError("it is not plain text")
        if encoding not in (*UNICODE, "cp1252") and found["confidence"] < MIN_CONFIDENCE:
            raise ValueError(f"it has too few letters to tell {encoding} from cp1252")
        if encoding not in UNICODE:
            note = "%s is not Unicode, and was read as %s. If that is wrong, %s."
            log.warning(note, path, encoding, advice)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding}") from None


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether it is damaged UTF-8: at least as many valid non-ASCII characters as bad bytes."""
    text = data.decode(errors="replace")
    bad = text.count("\ufffd")
    return 0 < 2 * bad <= len(text) - len(text.encode("ascii", "ignore"))
