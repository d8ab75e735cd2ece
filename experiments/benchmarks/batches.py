"""Plain decoding's tokens a second, by batch size, on the built-in prompts."""

from functools import partial

from experiments.benchmarks.common import interleaved, load, make_parser
from specdec import read_prompts
from specdec.engine import Engine, Request
from specdec.report.tables import format_table


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    target = load(args)
    prompts = [target.encode(conversation.turns[0]) for conversation in read_prompts()]

    def seconds_a_token(size: int) -> float:
        # No end tokens, so that the batch stays full.
        requests = [
            Request(prompts[i % len(prompts)], args.max_tokens, end_tokens=()) for i in range(size)
        ]
        results = Engine(target, batch_size=size).generate(requests)
        return sum(r.decode_seconds for r in results) / sum(len(r.tokens) - 1 for r in results)

    ms = interleaved({n: partial(seconds_a_token, n) for n in [1, *args.sizes]}, args.repeats)
    rows = [[str(n), f"{1000 / ms[n]:.0f}", f"{ms[1] / ms[n]:.2f}"] for n in ms]
    print(format_table([["batch", "tokens/s", "against batch 1"], *rows], labels=0))


if __name__ == "__main__":
    main()
