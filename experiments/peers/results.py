"""The tables of the peer benchmark, from what it saved."""

from typing import Any

import numpy as np

from specdec.analysis.statistics import infer_ratio
from specdec.report.markup import Table


def peer_tables(results: dict[str, Any]) -> list[Table]:
    optional = {"passes": _passes, "slow": _slow}
    tables = [table(results[part]) for part, table in optional.items() if part in results]
    return [_decoding(results), *tables]


def decoding_totals(results: dict[str, Any]) -> dict[str, np.ndarray]:
    """For each system, (2, prompts): its tokens and its seconds."""
    rows = [row["timed"] for row in results["decoding"]]
    return {name: np.array([row[name] for row in rows]).T for name in rows[0]}


def rate(totals: np.ndarray) -> float:
    return float(totals[0].sum() / totals[1].sum())


def _decoding(results: dict[str, Any]) -> Table:
    totals, quality, settings = decoding_totals(results), results["quality"], results["settings"]
    best = max((n for n in totals if not n.startswith("specdec")), key=lambda n: rate(totals[n]))

    def over(name: str, other: str) -> str:
        if name == other:
            return "1"
        found = infer_ratio(np.vstack([totals[name], totals[other]]))
        interval = f" ({found.low:.2f}\N{EN DASH}{found.high:.2f})" if found else ""
        return f"{rate(totals[name]) / rate(totals[other]):.2f}{interval}"

    rows = []
    for name, total in totals.items():
        system = name.partition(",")[0]
        sizes = f"{quality[system]['bits']:.2f}", f"{quality[system]['kl']:.3f}"
        ratios = over(name, f"{system}, plain"), over(name, best)
        rows.append([name, *sizes, f"{rate(total):.1f}", *ratios])
    header = ["System", "Bits a weight", "KL", "Tokens/s", "Over its plain", "Over the best peer"]
    caption = f"The first turns of {len(results['decoding'])} Spec-Bench prompts."
    notes = [
        f"KL is against transformers in float32, over {quality[system]['positions']:,} positions.",
        *(
            f"{arm}: {max(rates, key=rates.get)}, the best of {len(rates)} on training prompts."
            for arm, rates in settings.items()
        ),
    ]
    return Table("peers", caption, header, rows, notes=notes)


def _passes(passes: dict[str, Any]) -> Table:
    ms, speed = passes["ms"], passes["bytes"] / passes["ms"]["read"]  # bytes a millisecond

    def row(label: str, key: str, remark: str) -> list[str]:
        theirs = ms.get(f"llama.cpp {key}")
        beside = [f"{theirs:,.1f}", f"{theirs / ms[key]:.2f}"] if theirs else ["-", "-"]
        return [label, f"{ms[key]:,.1f}", *beside, remark]

    rows = [
        row("A plain step", "1", f"{ms['read'] / ms['1']:.0%} of the bandwidth"),
        row("8 rows", "8", f"{ms['8'] / ms['1']:.2f} steps"),
        row("A step at 4,000 tokens", "long 1", ""),
        row("8 rows at 4,000 tokens", "long 8", f"{ms['long 8'] / ms['long 1']:.2f} steps"),
        row("Prefill of 512 tokens", "prefill", f"{512_000 / ms['prefill']:.0f} tokens/s"),
        row(
            "A step of the 135M at q8",
            "small step",
            f"{passes['small bytes'] / speed / ms['small step']:.0%} of the bandwidth",
        ),
    ]
    header = ["Pass", "specdec, ms", "llama.cpp, ms", "Times faster", "specdec's is"]
    note = f"Memory read at {speed / 1e6:.1f} GB/s in the same run, by the best of 16 patterns."
    return Table(
        "passes", "One pass, at 128 tokens of context unless stated.", header, rows, notes=[note]
    )


def _slow(timed: dict[str, Any]) -> Table:
    rows = [[name, str(tokens), f"{tokens / s:.2f}"] for name, (tokens, s) in sorted(timed.items())]
    note = "Stock MLX has one thread on a CPU, so this says nothing of a Mac."
    caption = "The slower systems on one short prompt, timed once."
    return Table("slow-peers", caption, ["System", "Tokens", "Tokens/s"], rows, notes=[note])
