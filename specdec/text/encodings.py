"""From the bytes of a user's file to its text."""

import logging
from pathlib import Path

import chardet

log = logging.getLogger(__name__)

UTF_16, UTF_32 = ("utf-16", "utf-16-le", "utf-16-be"), ("utf-32", "utf-32-le", "utf-32-be")
UNICODE = ("ascii", "utf-8", "utf-8-sig", *UTF_16, *UTF_32)
# Spreadsheets on Windows save these. A longer list makes chardet misread short Western files.
CODE_PAGES = ("cp1252", "cp1251", "cp1253", "gb18030", "cp932", "cp949", "big5")


def read_text(path: Path, max_bytes: int) -> str:
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)  # a pipe has no size
    if len(data) > max_bytes:
        raise ValueError(f"it is over {max_bytes >> 10:,} KB")
    return decode(data, path)


def decode(
    data: bytes, path: Path, encoding: str | None = None, advice: str = "save it as UTF-8"
) -> str:
    """`advice` says how to overrule the code page that is detected."""
    if encoding is None:
        encoding = chardet.detect(
            data,
            max_bytes=len(data) + 1,
            include_encodings=UNICODE + CODE_PAGES,
            compat_names=False,
            no_match_encoding=None,
        )["encoding"]
        if encoding is None:
            raise ValueError("it is not plain text")
        if encoding not in UNICODE:
            note = "%s is not Unicode, and was read as %s. If that is wrong, %s."
            log.warning(note, path, encoding, advice)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding}") from None
