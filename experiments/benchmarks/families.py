"""A step, 8 rows and a rollback at q4: on about 1B random parameters, or on real checkpoints."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import mlx.core as mx

import specdec
from experiments.benchmarks.common import interleaved
from experiments.benchmarks.floors import Floors
from experiments.benchmarks.random_models import CONFIGS, write_random_model
from specdec.costs.timers import VerifyTimer
from specdec.report.tables import format_table

CONTEXT, ROUND_ROWS = 128, 5


def time_pass(target: specdec.Target, rows: int, kept: int | None = None) -> float:
    """The seconds for a pass, or with `kept` for the rollback that follows it."""
    cache = target.new_cache()
    cache.fill(CONTEXT)
    for tokens in ([1], range(100, 100 + rows)):  # the first pass touches the cache's memory
        cache.commit()
        started = perf_counter()
        (output,) = target.forward([specdec.Rows(cache, tokens)])
        mx.eval(output.logits)
    if kept is not None:
        started = perf_counter()
        cache.commit(kept)
        mx.eval(cache.state)
    return perf_counter() - started


def measure(family: str, repeats: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        if family in CONFIGS:
            write_random_model(family, Path(folder))
        target = specdec.load_target(folder if family in CONFIGS else family, weights="q4")
    timer = VerifyTimer(target)  # which gives experts real text
    jobs: dict[str, Callable[[], float]] = {
        "read": Floors(target.network.nbytes, target.kernels.threads).reading(),
        "step": partial(timer, CONTEXT, 1),
        "eight": partial(timer, CONTEXT, 8),
        "verify": partial(time_pass, target, ROUND_ROWS),
        # Rejecting only the last row leaves the most to replay.
        "rollback": partial(time_pass, target, ROUND_ROWS, ROUND_ROWS - 1),
    }
    ms = interleaved(jobs, repeats)
    return [
        family,
        f"{target.network.nbytes / 1e6:.0f}",
        f"{ms['step']:.1f}",
        f"{ms['step'] / ms['read']:.2f}",
        f"{ms['eight'] / ms['step']:.2f}",
        f"{ms['rollback'] / (ms['verify'] + ms['rollback']):.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(CONFIGS), help="or hub names")
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    header = ["family", "MB read", "step, ms", "step / read", "8 rows / step", "rollback share"]
    print(format_table([header, *(measure(family, args.repeats) for family in args.families)]))


if __name__ == "__main__":
    main()
