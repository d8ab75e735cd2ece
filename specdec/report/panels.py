"""Deals a figure's lines into panels, and keeps count of any that it cannot show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from specdec.analysis.methods import Method
from specdec.report.canvas import COLOURS, MAX_LINES, Canvas, look, not_shown
from specdec.report.styles import Style

MAX_PANELS = 6
FEW_METHODS = 4  # so few share one panel, whatever their groups


class Line(NamedTuple):
    """One or more methods that are drawn as one."""

    methods: Sequence[Method]
    name: str  # within its group
    label: str  # within the report
    group: str
    kind: str = ""  # lines of different kinds never share a panel

    @classmethod
    def of(cls, method: Method, kind: str = "") -> "Line":
        return cls([method], method.name, method.label, method.group, kind)


# Draws a line in these colours and markers, and returns the artist for the legend.
Plot = Callable[[Axes, Line, dict[str, Any]], Any]


class Panels:
    """Unless the methods are few, each group has its own panel."""

    def __init__(
        self, lines: Sequence[Line], methods: Sequence[Method], style: Style, x: str, y: str
    ) -> None:
        """`methods` are all of the report's, so that each keeps its colour in every figure."""
        by_group = len(methods) > FEW_METHODS and len({line.name for line in lines}) > 1
        known = list(dict.fromkeys(m.name if by_group else m.label for m in methods))
        keeps_looks = len(lines) > 1 and len(known) <= len(COLOURS)
        has_kinds = len({line.kind for line in lines}) > 1
        self._panels: dict[tuple[str, str], dict[str, Line]] = defaultdict(dict)
        self._numbers: dict[str, int] = {}  # of each entry's look
        self._crowded_out: list[str] = []
        for line in lines:
            last = line.methods[-1]
            place = line.group if by_group else "", line.kind if has_kinds else ""
            entry, key = (line.name, last.name) if by_group else (line.label, last.label)
            has_panel = place in self._panels or len(self._panels) < MAX_PANELS
            if has_panel and (entry in self._numbers or len(self._numbers) < MAX_LINES):
                number = known.index(key) if keeps_looks else len(self._numbers)
                self._numbers.setdefault(entry, number)
                self._panels[place][entry] = line
            else:
                self._crowded_out += [method.label for method in line.methods]
        groups = [group for group, _ in self._panels]
        self._places = sorted(self._panels, key=lambda place: (groups.index(place[0]), place[1]))
        self.lines = [line for panel in self._panels.values() for line in panel.values()]
        self.figure = Canvas(style, len(self._panels))
        for place in self._places:
            self.figure.add_panel(x, y, ": ".join(filter(None, place)))

    def draw(
        self, plot: Plot, remarks: Sequence[str] = (), keys: dict[str, Any] | None = None
    ) -> Canvas:
        """`keys` are further entries of the legend."""
        entries = dict.fromkeys(self._numbers)
        for axes, place in zip(self.figure.axes, self._places, strict=True):
            for entry, line in self._panels[place].items():
                entries[entry] = plot(axes, line, look(self._numbers[entry]))
        crowded_out = not_shown(self._crowded_out, "for lack of room")
        self.figure.add_key(entries | (keys or {}), [*remarks, *crowded_out])
        return self.figure


def sideways_shifts(labels: Sequence[str], most: float) -> dict[str, float]:
    """For lines whose points stand at the same places, so that no interval hides another."""
    spread = min(most, 0.04 * (len(labels) - 1))
    return dict(zip(labels, np.linspace(-spread, spread, len(labels)), strict=True))
