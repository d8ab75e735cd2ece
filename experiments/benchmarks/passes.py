"""The cost of a pass by its rows, beside the time to read its bytes and to do its bare products."""

from functools import partial

import specdec
from experiments.benchmarks.common import interleaved, load, make_parser
from experiments.benchmarks.floors import PRODUCT_FLAGS, Floors
from specdec.costs.timers import VerifyTimer
from specdec.kernels.schedules import tune_schedules
from specdec.report.tables import format_table


def worst_cliff(times: dict[int, float]) -> str:
    ratio, fewer, more = max((times[a] / times[b], a, b) for a in times for b in times if a < b)
    return f"Dearest beside a larger count: {fewer} rows take {ratio:.3f} of the time of {more}."


def measure(target: specdec.Target, context: int, counts: list[int], repeats: int) -> None:
    timer, kernels, weight_bytes = VerifyTimer(target), target.kernels, target.network.nbytes
    cache = target.new_cache()
    cache.fill(context)
    floors = Floors(weight_bytes, kernels.threads)
    jobs = {("read", 0): floors.reading()}
    jobs |= {("pass", rows): partial(timer, context, rows) for rows in [1, *counts]}
    if kernels.name in PRODUCT_FLAGS and target.weights in ("q4", "q4-calibrated"):
        products = floors.products(kernels.name, [rows for rows in [1, *counts] if rows <= 8])
        jobs |= {("products", rows): job for rows, job in products.items()}
    times = interleaved(jobs, repeats)

    bytes_per_ms = weight_bytes / times["read", 0]
    read = (weight_bytes + cache.nbytes) / bytes_per_ms
    print(f"At {context} tokens of context, memory is read at {bytes_per_ms / 1e6:.1f} GB/s.")
    sizes = f"{weight_bytes / 1e6:.0f} MB of weights and {cache.nbytes / 1e6:.0f} MB of cache"
    print(f"{sizes} would take {read:.1f} ms.\n")
    passes = {rows: ms for (kind, rows), ms in times.items() if kind == "pass"}
    table = [["rows", "ms", "plain steps", "over its bytes", "bare products, ms", "over those"]]
    for rows, ms in passes.items():
        bare = times.get(("products", rows))
        beside = [f"{bare:.1f}", f"{ms / bare:.2f}"] if bare else ["", ""]
        table.append([f"{rows}", f"{ms:.1f}", f"{ms / passes[1]:.2f}", f"{ms / read:.2f}", *beside])
    print(format_table(table, labels=0))
    print(f"\n{worst_cliff(passes)}\n", flush=True)


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4000])
    parser.add_argument("--rows", type=int, nargs="+", default=list(range(2, 33)))
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--kv-bits", type=int)
    args = parser.parse_args()
    target = load(args, args.kv_bits)
    tune_schedules(target.kernels, afresh=False)  # as before any run
    for context in args.contexts:
        measure(target, context, args.rows, args.repeats)


if __name__ == "__main__":
    main()
