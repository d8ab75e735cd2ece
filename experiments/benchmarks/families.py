"""A step, 8 rows and a rollback at q4: on about 1B random parameters, or on real checkpoints.

With --generic, a prompt of 800 tokens and the steps after it at q8: models on the generic path,
each beside a tuned one of its size.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx

import specdec
from experiments.benchmarks.common import interleaved
from experiments.benchmarks.floors import Floors
from experiments.benchmarks.random_models import CONFIGS, PAIRS, write_random_model
from specdec.costs.timers import VerifyTimer
from specdec.report.tables import format_table

CONTEXT, ROUND_ROWS, PROMPT = 128, 5, 800


def load(model: str | dict[str, Any], bits: int) -> specdec.Target:
    """`model` is a hub name, or the config of a random one."""
    if isinstance(model, str):
        return specdec.load_target(model, weights=f"q{bits}")
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(model, Path(folder), bits)
        return specdec.load_target(folder, weights=f"q{bits}")


def time_prefill(target: specdec.Target) -> float:
    started = perf_counter()
    target.logits(list(range(PROMPT)), last=1)
    return perf_counter() - started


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
    target = load(CONFIGS[family] | {"model_type": family} if family in CONFIGS else family, 4)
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


def compare(name: str, repeats: int) -> list[str]:
    generic, tuned = (load(model, 8) for model in PAIRS[name])
    timers = VerifyTimer(generic), VerifyTimer(tuned)
    kinds = [
        ([partial(time_prefill, target) for target in (generic, tuned)], max(1, repeats // 7)),
        ([partial(timer.plain_step, PROMPT) for timer in timers], repeats),
        ([partial(timer, PROMPT, ROUND_ROWS) for timer in timers], repeats),
    ]
    row = [name]
    for jobs, count in kinds:
        own, other = interleaved(dict(enumerate(jobs)), count).values()
        row += [f"{own:.1f}", f"{own / other:.2f}"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(CONFIGS), help="or hub names")
    parser.add_argument("--generic", nargs="*", choices=list(PAIRS), help="by default, all")
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    if args.generic is None:
        header = ["MB read", "step, ms", "step / read", "8 rows / step", "rollback share"]
        rows = [measure(family, args.repeats) for family in args.families]
    else:
        header = ["prompt, ms", "/ tuned", "step, ms", "/ tuned", "5 rows, ms", "/ tuned"]
        rows = [compare(name, args.repeats) for name in args.generic or PAIRS]
    print(format_table([["family", *header], *rows]))


if __name__ == "__main__":
    main()
