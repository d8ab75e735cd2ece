"""Replays every gate over some traces, on each trace's own table and on two hypothetical ones."""

import argparse
from statistics import fmean
from time import perf_counter

import specdec
from specdec.report.tables import format_table
from specdec.traces import Replay, Trace

TABLES = ("own", "m1-max", "1-or-64")
GATES = {
    "reference": specdec.ReferenceGate(),
    "heuristic": specdec.HeuristicGate(),
    "threshold": specdec.ThresholdGate(),
    "cost, chains": specdec.CostGate(nodes=0),
    "cost": specdec.CostGate(),
}


def against_live(traces: list[Trace], folder: str) -> None:
    """Replays each trace on the cost table of the run in `folder` that has its drafter."""
    runs = specdec.load_runs(folder, outputs=False).runs
    for trace in traces:
        for run in runs[runs.drafter_key == trace.about.drafter_key].itertuples():
            table = specdec.CostTable.load(f"{run.folder}/costs.json")
            found = specdec.replay(trace, specdec.CostGate(), table)
            print(
                f"{run.drafter}: replayed {found.speedup:.3f}x, live {run.speedup:.3f}x, "
                f"{found.speedup / run.speedup - 1:+.1%}. Tokens a round: "
                f"{found.summary()['tokens_per_round']:.3f}, live {run.tokens_per_round:.3f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", help="folders from `specdec trace`")
    parser.add_argument("--live", help="a run of the `cost` gate on the same prompts, to compare")
    args = parser.parse_args()
    traces = [specdec.load_trace(folder) for folder in args.traces]
    rows, leads = [["drafter", "table", "oracle", "best fixed", *GATES]], []
    seconds, tokens = dict.fromkeys(["fixed", *GATES], 0.0), 0

    def timed(name: str, trace: Trace, gate: specdec.Gate, table: specdec.CostTable) -> Replay:
        started = perf_counter()
        result = specdec.replay(trace, gate, table)
        seconds[name] += perf_counter() - started
        return result

    for trace in traces:
        for name in TABLES:
            table = trace.costs if name == "own" else specdec.CostTable.load(name)
            fixed = [timed("fixed", trace, specdec.FixedGate(width), table) for width in range(9)]
            best = max(fixed, key=lambda result: result.speedup)
            found = {gate: timed(gate, trace, GATES[gate], table).speedup for gate in GATES}
            tokens += sum(len(output.drafts) for output in trace.outputs)
            oracle = best.oracle_speedup
            cells = [f"{x:.2f} ({x / oracle:.0%})" for x in (best.speedup, *found.values())]
            cells[0] += f" at {best.gate.width}"
            rows.append([trace.about.drafter, name, f"{oracle:.2f}", *cells])
            rivals = best.speedup, found["reference"]
            leads.append(
                [found[g] / rival - 1 for g in ("cost, chains", "cost") for rival in rivals]
            )

    print(f"Speed-up, with its share of the oracle's\n\n{format_table(rows, labels=2)}\n")
    columns = list(zip(*leads, strict=True))
    for gate, fixed_leads, reference_leads in [
        ("cost, chains", *columns[:2]),
        ("cost", *columns[2:]),
    ]:
        print(
            f"{gate}: at worst {min(fixed_leads):+.1%} on the best fixed width, "
            f"and on average {fmean(reference_leads):+.1%} on reference"
        )
    seconds["fixed"] /= 9
    print("Tokens replayed a second:", {name: round(tokens / s) for name, s in seconds.items()})
    if args.live:
        against_live(traces, args.live)


if __name__ == "__main__":
    main()
