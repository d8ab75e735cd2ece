"""index.html: the tables, the figures and the answers on one page, which needs no other file."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import jinja2

from specdec.analysis.methods import Method
from specdec.report.markup import Table
from specdec.report.rejections import lines_of
from specdec.store.files import write_text

MAX_ANSWERS = 4000  # on the page, shared equally between the methods


def write_index(
    folder: Path, tables: Sequence[Table], drawn: Sequence[str], methods: Sequence[Method]
) -> None:
    source = resources.files(__package__).joinpath("index.html.jinja").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    images = {n: base64.b64encode((folder / f"{n}.png").read_bytes()).decode() for n in drawn}
    per_method = max(1, MAX_ANSWERS // max(1, len(methods)))
    answers = [(method, list(islice(_answers(method), per_method))) for method in methods]
    shown = [(method, outputs) for method, outputs in answers if outputs]
    write_text(folder / "index.html", page.render(tables=tables, images=images, answers=shown))


def _answers(method: Method) -> Iterator[dict[str, Any]]:
    for line in lines_of(method):
        if spans := list(_spans(line)):
            name = {key: line[key] for key in ("prompt_id", "turn", "category")}
            yield name | {
                "tokens": len(line["tokens"]),
                "spans": spans,
                "right": line.get("correct"),
            }


def _spans(line: Mapping[str, Any]) -> Iterator[tuple[str, str, str | None]]:
    """Text, its kind, and what was proposed in its place. An older run has only the text."""
    pieces = line.get("pieces") or ([[line["text"], "unknown"]] if line.get("text") else [])
    for kind, run in groupby(pieces, lambda piece: piece[1]):
        if kind == "corrected":
            yield from ((text, kind, next(iter(proposed), None)) for text, _, *proposed in run)
        else:
            yield "".join(piece[0] for piece in run), kind, None
