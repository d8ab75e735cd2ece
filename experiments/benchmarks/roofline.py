"""How far a roofline is from the measured cost tables in this repository. It times nothing."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import specdec
from specdec.costs import CostTable
from specdec.costs.estimates import estimated_fields
from specdec.costs.roofline import Decoder, Device
from specdec.report.tables import format_table

RECORDS = Path(__file__).parents[1] / "records"
SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
MODELS: dict[str, dict[str, Any]] = {
    name: dict(zip((*SIZES, "num_key_value_heads", "head_dim", "vocab_size"), sizes, strict=True))
    for name, sizes in {
        "135M": (576, 1536, 30, 9, 3, 64, 49152),
        "360M": (960, 2560, 32, 15, 5, 64, 49152),
        "1.7B": (2048, 8192, 24, 32, 32, 64, 49152),
        "27B": (5120, 17408, 64, 24, 4, 256, 248320),
        "27B's DFlash2": (5120, 17408, 5, 32, 8, 128, 248320),
        "360M's MTP": (960, 2048, 1, 15, 5, 64, 8192 + 1024),
        "360M's DFlash2": (960, 960, 2, 10, 10, 64, 8192 + 1024),
    }.items()
}
MODELS["27B"]["layer_types"] = ["linear_attention"] * 3 + ["full_attention"]
for head in ("360M's MTP", "360M's DFlash2"):
    MODELS[head] |= {"layer_types": ["sliding_attention"], "sliding_window": 256}
DRAFTERS = {  # by the start of their names in a cost table
    "mtp": {"model": MODELS["360M's MTP"], "bits": 8.5},
    "dflash2": {"model": MODELS["360M's DFlash2"], "bits": 8.5, "parallel": True},
    "SmolLM2-135M-Instruct q8": {"model": MODELS["135M"], "bits": 8.5},
}
Measured = tuple[str, str, float]  # a record's folder, its model, and its bits with the scales
PLAIN_FORMATS = [
    ("trees/0", "1.7B", 4.5),
    ("headline-avx2", "1.7B", 4.5),
    ("headline-long", "1.7B", 4.5),
    ("cache/0", "360M", 8.5),
    ("weights/1", "360M", 8),
    ("weights/2", "360M", 6.5),
    ("weights/4", "360M", 4.5),
    ("weights/6", "360M", 3.5),
]
CODED_FORMATS = [("weights/3", "360M", 6), ("weights/5", "360M", 4), ("weights/7", "360M", 3)]
ZEN_5 = [("headline", "1.7B", 4.5), ("headline-maths-code", "1.7B", 4.5)]
CPUS = {"AMD EPYC (family 25,": PLAIN_FORMATS + CODED_FORMATS, "AMD EPYC (family 26,": ZEN_5}
# The shipped tables, with their chips' nominal GB/s and TFLOPS.
MACS = {"m1-max": (400, 10.4), "m4-pro": (273, 9.2), "m1-max-cliff": (400, 10.4)}


def zen_3() -> dict[str, float]:
    """Bandwidth from a bare read, arithmetic from a prefill, and overhead from a small step."""
    passes = json.loads((RECORDS / "peers.json").read_text())["passes"]
    ms, weights = passes["ms"], passes["bytes"] * 8 / 4.5
    device = Device(passes["bytes"] / ms["read"] / 1e6, 2 * 512 * weights / ms["prefill"] / 1e9)
    bare_step = Decoder.of(MODELS["135M"], 8.5, 0).pass_ms(device, 1, 128)
    return vars(device) | {"overhead_ms": ms["small step"] - bare_step}


def estimate(model: str, bits: float, rates: Mapping[str, float], drafter: Any = None) -> CostTable:
    section = {"model": MODELS[model], "bits": bits, "drafter": drafter, **rates}
    return CostTable(**estimated_fields(section))


def from_two_speeds(folder: str, model: str, bits: float) -> dict[str, float]:
    """The rates at which a roofline meets this table's plain step and its widest pass."""
    curve = CostTable.load(RECORDS / folder / "costs.json").verify_ms[128]
    decoder, ample = Decoder.of(MODELS[model], bits, 0), 1e6
    return {
        "bandwidth_gb_s": decoder.pass_ms(Device(1, ample), 1, 128) / curve[1],
        "tflops": decoder.pass_ms(Device(ample, 1), 32, 128) / curve[32],
    }


def curve_ratios(estimated: Any, measured: Any) -> dict[tuple[int, int], float]:
    return {
        (context, size): estimated[context][size] / ms
        for context, curve in measured.items()
        for size, ms in curve.items()
    }


def pass_ratios(tables: Iterable[Measured], rates: Mapping[str, float] | None) -> list[float]:
    """With no `rates`, each table gives its own, and the two points that gave them do not count."""
    ratios = []
    for folder, model, bits in tables:
        estimated = estimate(model, bits, rates or from_two_speeds(folder, model, bits))
        measured = CostTable.load(RECORDS / folder / "costs.json")
        points = curve_ratios(estimated.verify_ms, measured.verify_ms)
        ratios += [r for point, r in points.items() if rates or point not in ((128, 1), (128, 32))]
    return ratios


def draft_ratios(rates: Mapping[str, float]) -> list[float]:
    ratios: list[float] = []
    for name, curves in CostTable.load(RECORDS / "cache/0/costs.json").draft_ms.items():
        for start in filter(name.startswith, DRAFTERS):
            (estimated,) = estimate("360M", 8.5, rates, DRAFTERS[start]).draft_ms.values()
            ratios += curve_ratios(estimated, curves).values()
    return ratios


def speedup_ratios(rates: Mapping[str, float] | None) -> list[float]:
    """One trace, replayed on a roofline and on a measured table, at fixed widths."""
    trace, ratios = specdec.load_trace(RECORDS / "gates/mtp-trace"), []
    for folder, model, bits in PLAIN_FORMATS[3:]:
        device = rates or from_two_speeds(folder, model, bits)
        tables = estimate(model, bits, device, DRAFTERS["mtp"]), RECORDS / folder / "costs.json"
        for width in (1, 2, 4):
            replays = (specdec.replay(trace, specdec.FixedGate(width), table) for table in tables)
            # The gate's own time is left out, since it changes from one replay to the next.
            estimated, measured = (
                r.plain_ms / sum(row["draft_ms"] + row["verify_ms"] for row in r.round_rows)
                for r in replays
            )
            ratios.append(estimated / measured)
    return ratios


def mac_ratios(name: str) -> list[float]:
    """Whole rounds, in plain steps. Nothing is known of their overhead, so none is given."""
    drafter = {"model": MODELS["27B's DFlash2"], "bits": 4.5, "parallel": True}
    prices = estimate("27B", 3.2, vars(Device(*MACS[name])), drafter).prices("dflash2")
    (published,) = CostTable.load(name).verify_ms.values()
    return [
        (prices.draft(rows - 1, 128) + prices.verify(rows, 128)) / prices.verify(1, 128) / steps
        for rows, steps in published.items()
        if rows > 1
    ]


def check_cpus() -> None:
    """A record that is measured again may come from another CPU than its row names."""
    for cpu, tables in CPUS.items():
        for folder, _, _ in tables:
            hardware = CostTable.load(RECORDS / folder / "costs.json").key["hardware"]
            if not hardware.startswith(cpu):
                raise SystemExit(f"{folder} is now from {hardware}. List it under that CPU.")


def errors() -> str:
    check_cpus()
    rates = zen_3()
    bare = rates | {"overhead_ms": 0}
    checks = {
        "Zen 3: passes, at `q3` to `q8` and `int8`": pass_ratios(PLAIN_FORMATS, rates),
        "The same with no overhead": pass_ratios(PLAIN_FORMATS, bare),
        "Zen 3: passes, at `lut4`, `lut6` and `trellis3`": pass_ratios(CODED_FORMATS, rates),
        "Zen 3: drafts of MTP, DFlash2 and a small model": draft_ratios(rates),
        "Zen 3: MTP's replayed speed-up, at widths 1, 2 and 4": speedup_ratios(rates),
        "Zen 3, from two speeds: passes, in all those formats": pass_ratios(
            PLAIN_FORMATS + CODED_FORMATS, None
        ),
        "Zen 3, from two speeds: MTP's replayed speed-up": speedup_ratios(None),
        "Zen 5, from two speeds: passes": pass_ratios(ZEN_5, None),
        **{f"`{name}`: whole rounds, in plain steps": mac_ratios(name) for name in MACS},
    }
    rows = [["Against", "Points", "Median error", "Lowest", "Highest"]]
    for name, ratios in checks.items():
        typical = median(abs(ratio - 1) for ratio in ratios)
        extremes = (f"{ratio - 1:+.0%}" for ratio in (min(ratios), max(ratios)))
        rows.append([name, str(len(ratios)), f"{typical:.0%}", *extremes])
    return format_table(rows, style="pipe")


if __name__ == "__main__":
    print({name: round(value, 2) for name, value in zen_3().items()}, errors(), sep="\n\n")
