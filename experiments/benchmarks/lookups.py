"""Tokens a round of the drafters that have no weights, when each may verify as many rows."""

import specdec
from drafters import NgramDrafter, RecyclingDrafter, SuffixDrafter
from experiments.benchmarks.common import load, make_parser
from specdec import read_prompts
from specdec.report.tables import format_table


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8")
    parser.add_argument("prompts", help="a file of prompts; only first turns are used")
    parser.add_argument("--limit", type=int, default=30)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 8])
    args = parser.parse_args()
    target = load(args)
    chosen = read_prompts(args.prompts, limit=args.limit)
    prefixes = specdec.PrefixCache(target, 2**32)  # nothing is timed, so prefills can be shared

    table, texts = [["drafter", "most rows", "mean rows", "tokens/round"]], set()
    for rows in args.rows:
        chain, tree = specdec.FixedGate(rows - 1), specdec.FixedGate(rows - 1, nodes=rows - 1)
        arms = {
            "ngram": (NgramDrafter(), chain),
            "ngram, min_n=1": (NgramDrafter(min_n=1), chain),  # which drafts nearly as often
            "suffix": (SuffixDrafter(), chain),
            "recycling, as a tree": (RecyclingDrafter(), tree),
        }
        for name, (drafter, gate) in arms.items():
            engine = specdec.Engine(target, drafter, gate, batch_size=1, prefix_cache=prefixes)
            results = engine.generate(specdec.Request(c.turns[0], args.max_tokens) for c in chosen)
            texts.add(tuple(result.text for result in results))
            rounds = [round for result in results for round in result.rounds]
            sums = sum(r.rows for r in rounds), sum(r.emitted for r in rounds)
            table.append([name, str(rows), *(f"{n / len(rounds):.2f}" for n in sums)])
    print(format_table(table, labels=1))
    print(f"\nThe same text from every drafter: {len(texts) == 1}")


if __name__ == "__main__":
    main()
