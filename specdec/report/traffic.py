"""Tables of what clients wait: in runs under load, and in what `specdec serve` recorded."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from specdec.analysis.latency import gains, latencies
from specdec.analysis.methods import Method
from specdec.analysis.metrics import tokens_per_round, width_zero_share
from specdec.analysis.records import ADVICE, folders, naming_damage
from specdec.errors import SpecdecError
from specdec.report.markup import Table
from specdec.report.results import acceptance_table
from specdec.report.tables import drafter_label, number
from specdec.store.kinds import REQUESTS, SERVED, SERVED_FORMAT

FIELDS = {
    "arrival_seconds",
    "token_seconds",
    "prompt_length",
    "cached_tokens",
    "finish_reason",
    "rounds",
}
HEADER = ("Tokens/s", "First token, s", "Between tokens, ms", "Between chunks, ms", "Answer, s")
NOTE = (
    "Pairs are the median and the 99th percentile, and the last time is a mean. A round's tokens "
    "come as one chunk, whose wait they share equally. Throughput counts idle time too."
)


def load_table(methods: Sequence[Method]) -> Table | None:
    rows = []
    for method in (m for m in methods if "load.rate" in m.settings):
        g, rate = method.generations, f"{method.settings['load.rate']:g}"
        rows.append([method.label, rate, *_waits(latencies(g)), *map(number, gains(g))])
        rows.append(["beside it, plain", rate, *_waits(latencies(g, "baseline_")), "", ""])
    header = ["Method", "Requests/s", *HEADER, "Gain in tokens/s", "Gain in answer"]
    caption = "Under Poisson arrivals, which are the same for plain decoding."
    return Table("load", caption, header, rows, notes=[NOTE]) if rows else None


def traffic_tables(root: Path) -> list[Table]:
    """A row for each start of a server within `root`. One that is still running may be read."""
    if not root.is_dir():
        return []
    rows, rounds, notes = [], {}, [NOTE]
    for place in folders(root):
        if not (place / SERVED).exists():
            continue
        with naming_damage(place):
            manifest = SERVED_FORMAT.read(place / SERVED, ADVICE)
            drafter = drafter_label(manifest["drafter"] or "plain", manifest["synthetic"])
            rule = f", {manifest['accept']} (lossy)" if manifest["lossy"] else ""
            name = place.name if place == root else place.relative_to(root).as_posix()
            label = f"{name}: {drafter}{rule}"
            if (g := pd.DataFrame(read_answers(place / REQUESTS))).empty:
                rows.append([label, "0", *["-"] * (4 + len(HEADER))])
                continue
            lists = pd.DataFrame(list(g.rounds))
            rounds[label] = lists.explode(list(lists)).dropna().astype(int)
            rows.append([label, *_cells(g, rounds[label])])
            if "lost_before" in g:
                notes.append(f"{name} lacks {g.lost_before.sum():.0f} answers: its disk was full.")
    header = ["Server", "Answers", "Unfinished", *HEADER]
    header += ["Tokens/round", "Width 0", "Reused"]
    caption = "Served traffic. Nothing was decoded plainly beside it, so it has no speed-up."
    tables = [Table("served", caption, header, rows, notes=notes)] if rows else []
    return tables + ([acceptance_table(rounds, "served_acceptance")] if rounds else [])


def read_answers(path: Path) -> Iterator[dict[str, Any]]:
    """Only a last line with no end may be cut short, since it may still be being written."""
    with suppress(FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace") as file:
        for count, line in enumerate(file, 1):
            try:
                answer = dict(json.loads(line))
            except (ValueError, TypeError):
                answer = {}
            if answer.keys() >= FIELDS:
                yield answer
            elif line.strip() and line.endswith("\n"):
                raise SpecdecError(f"Line {count} of {path} is damaged. Delete that line.")


def _cells(g: pd.DataFrame, rounds: pd.DataFrame) -> list[str]:
    return [
        str(len(g)),
        str(g.finish_reason.isin(["cancelled", "error"]).sum()),
        *_waits(latencies(g)),
        number(tokens_per_round(rounds.assign(rounds=1))),
        number(width_zero_share(rounds), ".0%"),
        number(g.cached_tokens.sum() / g.prompt_length.sum(), ".0%"),
    ]


def _waits(waits: Mapping[str, Any]) -> list[str]:
    """Of `latencies`, under HEADER."""

    def pair(name: str, scale: float, style: str) -> str:
        return " / ".join(number(x and x * scale, style) for x in waits[name].values())

    return [
        number(waits["throughput"], ".1f"),
        pair("time_to_first_token", 1, ".2f"),
        pair("time_between_tokens", 1000, ".1f"),
        pair("time_between_chunks", 1000, ".1f"),
        number(waits["time_to_last_token"]),
    ]
