"""index.html: who won, then the prompts, the tables and the figures. It needs no other file."""

import base64
import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from specdec.analysis.methods import Method
from specdec.report.answers import find_prompts
from specdec.report.contents import Contents
from specdec.report.markup import Table
from specdec.report.notes import crowding
from specdec.report.results import ALL
from specdec.report.tables import UNDER_LOAD, number
from specdec.report.verdicts import Verdict, find_verdicts
from specdec.store.files import write_bytes
from specdec.store.home import short_path

MAX_METHODS = 32  # only so many have their answers side by side
BRACKETED = re.compile(r"([\d.,%-]+) (\(.*\))")  # a figure, and its interval or its count


def write_index(
    folder: Path, contents: Contents, tables: Sequence[Table], captions: Mapping[str, str]
) -> None:
    """`captions` is by the name of each figure that is in the folder."""
    methods = contents.methods
    verdicts = find_verdicts(methods, contents.over_plain) if methods else []
    shown = _best_first(methods, verdicts)[:MAX_METHODS]
    prompts, prompt_count = find_prompts(shown) if shown else ([], 0)
    answers = [answer for prompt in prompts for answer in prompt.answers if answer]
    is_loaded = any("load.rate" in method.settings for method in methods)
    script = _resource("index.js")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "parts": _parts, "or_null": _or_null}
    page = environment.from_string(_resource("index.html.jinja")).render(
        about=_about(contents),
        verdicts=verdicts,
        caveats=[*crowding(methods), *([UNDER_LOAD] if is_loaded else [])],
        wins=Counter(verdict.winner.name for verdict in verdicts).most_common(),
        methods=methods,
        shown=shown,
        prompts=prompts,
        prompt_count=prompt_count,
        has_tokens=any(answer.tokens for answer in answers),
        has_text=any(answer.text for answer in answers),
        tables=[_pooled_first(table) for table in tables],
        figures=[
            (name, text, _base64((folder / f"{name}.png").read_bytes()))
            for name, text in captions.items()
        ],
        style=_resource("index.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    write_bytes(folder / "index.html", page.encode(errors="replace"))


def _best_first(methods: Sequence[Method], verdicts: Sequence[Verdict]) -> list[Method]:
    """Each group's best, then each one's second, and so on. Any with no speed come last."""
    places = {
        entry.method.label: (not entry.competes, place)
        for verdict in verdicts
        for place, entry in enumerate(entry for entry in verdict.ranking if entry.method)
        if entry.method
    }
    return sorted(methods, key=lambda method: places.get(method.label, (True, math.inf)))


def _about(contents: Contents) -> dict[str, Any]:
    """Which records the page is of. The dates are theirs, so that they always give one page."""
    runs = contents.runs.runs.reindex(columns=["run", "created", "commit", "hardware"])
    runs = runs.astype(object).fillna("").map(str)
    labels = {run: method.label for method in contents.methods for run in method.runs.run}
    days = sorted({created[:10] for created in runs.created if created})
    return {
        "name": Path(short_path(str(contents.runs.folder.resolve()))).name,
        "models": list(dict.fromkeys(method.settings["model"] for method in contents.methods)),
        "hardware": next(iter(runs.hardware), ""),
        "days": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        "runs": runs.assign(method=runs.run.map(labels)).to_dict("records"),
    }


def _pooled_first(table: Table) -> Table:
    """Moves the columns for all the tasks beside the names, where no width can cut them off."""
    size = len(table.subheads) or 1
    if (table.spans or table.header)[-1] != ALL:
        return table
    count = len(table.header)
    order = [*range(table.labels), *range(count - size, count), *range(table.labels, count - size)]
    header, *rows = ([row[i] for i in order] for row in [table.header, *table.rows])
    bold = {(row, order.index(column)) for row, column in table.bold}
    spans = [*table.spans[-1:], *table.spans[:-1]]
    return replace(table, header=header, rows=rows, bold=bold, spans=spans)


def _parts(cell: str) -> tuple[str, ...]:
    return match.groups() if (match := BRACKETED.fullmatch(cell)) else (cell, "")


def _or_null(answer: Any) -> str:
    """An answer's speed-up, as JSON."""
    return "null" if answer is None or pd.isna(answer.speedup) else f"{answer.speedup:.6g}"


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
