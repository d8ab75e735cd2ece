"""The cost of a pass by its rows, beside the time to read the weights once."""

from collections.abc import Callable
from functools import partial

from experiments.benchmarks.bandwidth import MemoryReader
from experiments.benchmarks.common import interleaved, load, make_parser
from specdec.analysis.tables import format_table
from specdec.costs.probes import VerifyProbe


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[2, 3, 4, 5, 8, 16])
    parser.add_argument("--repeats", type=int, default=41)
    args = parser.parse_args()
    target = load(args)

    probe, size = VerifyProbe(target), target.network.nbytes
    jobs: dict[int, Callable[[], float]] = {0: MemoryReader(size, target.kernels.threads)}
    jobs |= {rows: partial(probe, args.context, rows) for rows in [1, *args.rows]}
    times = interleaved(jobs, args.repeats)
    read = times.pop(0)
    print(f"Reading {size / 1e6:.0f} MB of weights: {read:.1f} ms, {size / read / 1e6:.1f} GB/s\n")
    table = [
        [f"{n}", f"{ms:.1f}", f"{ms / read:.2f}", f"{ms / times[1]:.2f}"] for n, ms in times.items()
    ]
    print(format_table([["rows", "ms", "weight reads", "plain steps"], *table], labels=0))


if __name__ == "__main__":
    main()
