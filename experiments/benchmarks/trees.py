"""Tokens a round of chains and trees under each lossless rule. Nothing is timed."""

import numpy as np

import specdec
from drafters import ModelDrafter
from experiments.benchmarks.common import load, make_parser, smollm2
from specdec import read_prompts
from specdec.report.tables import format_table

RESAMPLES = 2000  # of the prompts, for an interval


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8")
    parser.add_argument("prompts", help="a file of prompts; only first turns are used")
    parser.add_argument("--drafter", default=smollm2("135M"))
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=14)
    args = parser.parse_args()
    target, sampling = load(args), specdec.Sampling(args.temperature)
    chosen = read_prompts(args.prompts, limit=args.limit)
    requests = [specdec.Request(c.turns[0], args.max_tokens, sampling) for c in chosen]
    drafter, prefixes = ModelDrafter(args.drafter), specdec.PrefixCache(target, 2**31)
    chain, tree = specdec.FixedGate(args.depth), specdec.FixedGate(args.depth, nodes=args.nodes)
    arms = [(chain, "ratio"), (tree, "recursive"), (tree, "traversal"), (tree, "match")]

    table, rates = [["gate", "accept", "rounds", "tokens/round", "over the first", "95%"]], []
    samples = np.random.default_rng(0).integers(len(requests), size=(RESAMPLES, len(requests)))
    for gate, rule in arms:
        engine = specdec.Engine(target, drafter, gate, accept=rule, prefix_cache=prefixes)
        results = engine.generate(requests)
        rounds = np.array([len(result.rounds) for result in results])
        emitted = np.array([sum(r.emitted for r in result.rounds) for result in results])
        rate = emitted.sum() / rounds.sum()
        rates.append((rate, emitted[samples].sum(axis=1) / rounds[samples].sum(axis=1)))
        low, high = np.quantile(rates[-1][1] / rates[0][1], [0.025, 0.975])
        figures = f"{rate:.2f}", f"{rate / rates[0][0]:.2f}", f"{low:.2f} to {high:.2f}"
        table.append([gate.name, rule, str(rounds.sum()), *figures])
    print(format_table(table, labels=2))


if __name__ == "__main__":
    main()
