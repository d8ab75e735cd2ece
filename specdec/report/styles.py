"""The venues that tables and figures are set for, and how wide text is on their pages."""

import functools
import math
from typing import Any, NamedTuple

from matplotlib.font_manager import findfont, get_font
from matplotlib.ft2font import LoadFlags
from tueplots import figsizes, fontsizes

from specdec.errors import SpecdecError

INCH = 72.27  # TeX's points in an inch
TIMES = "STIXGeneral"  # comes with matplotlib, so a figure is the same on every machine


class Style(NamedTuple):
    text_width: float  # in points
    column_width: float
    font_sizes: dict[str, Any]  # for matplotlib. None is under 7 points


def _points(size: dict[str, Any]) -> float:
    return math.floor(INCH * size["figure.figsize"][0])


_SIZES = fontsizes.icml2024(default_smaller=0)
_PAGE = _points(figsizes.neurips2024())
STYLES = {
    "acl": Style(455, 219, _SIZES),  # 16 cm and 7.7 cm
    "icml": Style(_points(figsizes.icml2024_full()), _points(figsizes.icml2024_half()), _SIZES),
    "neurips": Style(_PAGE, _PAGE, fontsizes.neurips2024()),
}
DEFAULT = "acl"


def find_style(name: str) -> Style:
    if name not in STYLES:
        raise SpecdecError(f"Unknown style {name!r}. Choose from: {', '.join(STYLES)}.")
    return STYLES[name]


def text_width(text: str) -> float:
    """The width in ems. It is enough both for Times and for Computer Modern."""
    return sum(map(_advance, text))


def wrap(text: str, width: float) -> list[str]:
    """Lines of at most `width` ems. A word is cut only if it is longer than that."""
    lines = [""]
    for word in text.split(" "):
        if lines[-1] and text_width(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
            continue
        lines += [""] if lines[-1] else []
        for character in word:
            if lines[-1] and text_width(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


@functools.cache
def _advance(character: str) -> float:
    advances = []
    for family in (TIMES, "cmr10"):
        font = get_font(findfont(family))
        font.set_size(10, 72)
        if index := font.get_char_index(ord(character)):
            glyph = font.load_glyph(index, LoadFlags.NO_HINTING)
            advances.append(glyph.linearHoriAdvance / 65536 / 10)
    return max(advances, default=1.0)
