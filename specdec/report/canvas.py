"""What every figure shares: its venue's size and fonts, its panels, its legend and its files."""

import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tueplots import axes as line_widths

from specdec.report.markup import one_line
from specdec.report.styles import INCH, TIMES, Style, text_width, wrap
from specdec.store.files import replacing

# Okabe and Ito's colours, which any colour vision tells apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MARKERS = "osD^v<>p"
MAX_LINES = 2 * len(COLOURS)  # the second eight have other markers
PANEL_HEIGHT = 1.75  # inches
HANDLE = 3.4  # ems that a legend's entry takes beside its text
MAX_NAMED = 4  # methods that a remark names
DPI = 200
SETTINGS: Any = {
    **line_widths.lines(base_width=0.5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.family": [TIMES, "DejaVu Sans"],
    "legend.frameon": False,
    "legend.borderpad": 0.1,
    "legend.borderaxespad": 0.2,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.7,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.25,
    "lines.markersize": 3.2,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "savefig.bbox": "standard",  # a tight one would change the width
    "text.parse_math": False,  # a label with dollar signs stays text
    "text.usetex": False,
}


@contextmanager
def styled(style: Style) -> Iterator[None]:
    """For building a figure, and for rendering it."""
    with matplotlib.rc_context(SETTINGS | style.font_sizes), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class Canvas(Figure):
    """A figure at its printed size. It is a column wide, or the page if it has several panels."""

    def __init__(self, style: Style, panels: int = 1, height: float = PANEL_HEIGHT) -> None:
        self._style, self._columns = style, min(panels, 2 if panels == 4 else 3)
        self._rows = math.ceil(panels / self._columns)
        self.points = style.column_width if panels == 1 else style.text_width
        size = self.points / INCH, self._rows * height
        super().__init__(size, dpi=DPI * 0.75, layout="constrained")

    def add_panel(self, x: str, y: str, title: str = "") -> Axes:
        """Panels share their y axis, and only the first of a row names it."""
        place = len(self.axes)
        first = self.axes[0] if place else None
        axes = self.add_subplot(self._rows, self._columns, place + 1, sharey=first)
        axes.set(xlabel=x, ylabel="" if place % self._columns else y)
        axes.set_title(self.fill(title, 0.8 / self._columns, 8), fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        return axes

    def add_key(self, entries: Mapping[str, Any], remarks: Iterable[str] = ()) -> None:
        """A legend under the panels, below any remarks. The figure grows to hold it."""
        size = matplotlib.rcParams["legend.fontsize"]
        ems = self.points / size
        texts = ["\n".join(wrap(one_line(text), ems - HANDLE)) for text in entries]
        widest = max((text_width(text) for text in entries), default=0)
        columns = max(1, min(len(texts), int(ems / (0.85 * widest + HANDLE))))
        title = self.fill(" ".join(remarks), 1, size) or None
        options: dict[str, Any] = {"loc": "outside lower center", "title_fontsize": size}
        for count in range(columns, 0, -1):
            legend = self.legend(entries.values(), texts, ncols=count, title=title, **options)
            box = legend.get_window_extent()
            if box.width <= self.bbox.width or count == 1:
                break
            legend.remove()
        self.set_figheight(self.get_figheight() + box.height / self.dpi)

    def fill(self, text: str, share: float, size: float) -> str:
        """Breaks it into lines that take at most this share of the figure's width."""
        return "\n".join(wrap(one_line(text), share * self.points / size))

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled(self._style):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """So that a notebook shows it, with no pyplot."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def save(figure: Figure, folder: Path, name: str) -> None:
    """Writes a PDF and a PNG with no date inside, so the same records give the same files."""
    for kind, metadata in [("pdf", {"CreationDate": None}), ("png", {})]:
        figure.savefig(image := io.BytesIO(), format=kind, dpi=DPI, metadata=metadata)
        with replacing(folder / f"{name}.{kind}") as scratch:
            scratch.write_bytes(image.getvalue())


def look(number: int) -> dict[str, Any]:
    """The colour and marker of a figure's line."""
    lap, place = divmod(number, len(COLOURS))
    return {"color": COLOURS[place], "marker": MARKERS[(place + 3 * lap) % len(MARKERS)]}


def not_shown(names: Sequence[str], reason: str) -> list[str]:
    """The remark on what a figure leaves out, if it leaves out anything."""
    which = "; ".join(names) if len(names) <= MAX_NAMED else f"{len(names):,} methods"
    return [f"Not shown, {reason}: {which}."] if names else []
