"""The cost of a pass by its rows, beside the time to read the weights once."""

from collections.abc import Callable
from functools import partial

import specdec
from experiments.benchmarks.bandwidth import MemoryReader
from experiments.benchmarks.common import interleaved, load, make_parser
from specdec.costs.timers import VerifyTimer
from specdec.kernels.schedules import tune_schedules
from specdec.report.tables import format_table


def worst_cliff(times: dict[int, float]) -> str:
    ratio, fewer, more = max((times[a] / times[b], a, b) for a in times for b in times if a < b)
    return f"Dearest beside a larger count: {fewer} rows take {ratio:.3f} of the time of {more}."


def measure(target: specdec.Target, context: int, counts: list[int], repeats: int) -> None:
    timer, size = VerifyTimer(target), target.network.nbytes
    jobs: dict[int, Callable[[], float]] = {0: MemoryReader(size, target.kernels.threads)}
    jobs |= {rows: partial(timer, context, rows) for rows in [1, *counts]}
    times = interleaved(jobs, repeats)
    read = times.pop(0)
    print(f"At {context} tokens of context.")
    print(f"Reading {size / 1e6:.0f} MB of weights: {read:.1f} ms, {size / read / 1e6:.1f} GB/s\n")
    table = [
        [f"{n}", f"{ms:.1f}", f"{ms / read:.2f}", f"{ms / times[1]:.2f}"] for n, ms in times.items()
    ]
    print(format_table([["rows", "ms", "weight reads", "plain steps"], *table], labels=0))
    print(f"\n{worst_cliff(times)}\n", flush=True)


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4000])
    parser.add_argument("--rows", type=int, nargs="+", default=list(range(2, 33)))
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    target = load(args)
    tune_schedules(target.kernels, afresh=False)  # as before any run
    for context in args.contexts:
        measure(target, context, args.rows, args.repeats)


if __name__ == "__main__":
    main()
