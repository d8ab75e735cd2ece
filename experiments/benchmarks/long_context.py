"""The sparse drafter beside plain decoding, at a long context of real text.

A file's prompts are joined into one text, which is read once. Each question about it is then
answered by every arm in turn, and only decoding is timed.
"""

import specdec
from drafters import SparseDrafter
from experiments.benchmarks.common import load, make_parser
from specdec.report.tables import format_table
from specdec.text.loops import ends_in_loop

QUESTIONS = (
    "Summarise the stories above, in a paragraph for each.",
    "Which of the stories above matters most, and why? Explain at length.",
    "Write ten questions about the stories above, each with its answer.",
    "Describe the people in the stories above, and what each of them did.",
    "Write a letter to a friend about the first story above, in your own words.",
    "What do the stories above have in common, and how do they differ?",
)


def long_prompts(target: specdec.Target, texts: list[str], length: int) -> list[list[int]]:
    """A prompt for each question, of `length` tokens of text and the chat template's few."""
    tokens = target.tokenizer.encode("\n\n".join(texts), add_special_tokens=False, verbose=False)
    if len(tokens) < length:
        raise SystemExit(f"The prompts have only {len(tokens):,} tokens. Lower --context.")
    text = target.tokenizer.decode(tokens[:length])
    return [target.encode(f"{text}\n\n{question}") for question in QUESTIONS]


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4-calibrated")
    parser.add_argument("prompts", help="a file of prompts, such as Spec-Bench")
    parser.add_argument("--categories", nargs="*", default=["summarization"])
    parser.add_argument("--context", type=int, default=8000, help="tokens of text")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--budgets", type=int, nargs="+", default=[SparseDrafter().budget])
    parser.add_argument("--width", type=int, default=4, help="of the fixed gate")
    args = parser.parse_args()
    rows = specdec.read_prompts(args.prompts, categories=args.categories)
    target = load(args)
    prompts = long_prompts(target, [row.turns[0] for row in rows], args.context)

    prefixes = specdec.PrefixCache(target, 2**40)  # its entries share the text's pages
    engines = {"plain": specdec.Engine(target, prefix_cache=prefixes)}
    for drafter in map(SparseDrafter, args.budgets):
        for gate in (specdec.CostGate(), specdec.FixedGate(args.width)):
            engine = specdec.Engine(target, drafter, gate, prefix_cache=prefixes)
            engines[f"{drafter.name}, {gate.name}"] = engine
    for engine in engines.values():
        engine.generate([specdec.Request(prompts[0], 8)])  # the prefill, and a warm-up

    results: dict[str, list[specdec.Generation]] = {name: [] for name in engines}
    for number, prompt in enumerate(prompts):
        for name in list(engines)[:: -1 if number % 2 else 1]:
            results[name] += engines[name].generate([specdec.Request(prompt, args.max_tokens)])

    plain = results["plain"]
    table = [["", "tokens/s", "speed-up", "by question", "tokens/round", "accepted", "identical"]]
    table += [[name, *figures(answers, plain)] for name, answers in results.items()]
    print(format_table(table, labels=1))
    tokens = sum(len(answer.tokens) for answer in plain)
    loops = sum(ends_in_loop(answer.tokens) for answer in plain)
    print(f"\n{tokens} tokens after prompts of about {len(prompts[0]):,}; {loops} answers loop")


def figures(answers: list[specdec.Generation], plain: list[specdec.Generation]) -> list[str]:
    rounds = [round for answer in answers for round in answer.rounds]
    pairs = list(zip(answers, plain, strict=True))
    ratios = [b.decode_seconds / a.decode_seconds for a, b in pairs if a.rounds]
    seconds, plain_seconds = (sum(a.decode_seconds for a in arm) for arm in (answers, plain))
    tokens = sum(round.emitted for round in rounds)
    judged = sum(min(round.accepted + 1, round.drafted) for round in rounds)
    return [
        f"{tokens / seconds:.1f}",
        f"{plain_seconds / seconds:.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        f"{tokens / len(rounds):.2f}",
        f"{sum(round.accepted for round in rounds) / judged:.3f}" if judged else "",
        str(all(a.tokens == b.tokens for a, b in pairs)),
    ]


if __name__ == "__main__":
    main()
