"""The process's resident memory over 30 generations with the default drafter. Linux only."""

from pathlib import Path

import specdec
from drafters import ModelDrafter
from experiments.benchmarks.common import load, make_parser
from specdec import read_prompts
from specdec.report.tables import format_table


def peak_since_last_call() -> float:
    """In MB."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4")
    parser.add_argument("--generations", type=int, default=30)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--prompt-tokens", type=int, help="repeat each prompt to this length")
    args = parser.parse_args()
    target, drafter = load(args), ModelDrafter()
    drafter.attach(target)
    models, prompts = (target, drafter.model), read_prompts()
    weights = sum(model.network.nbytes for model in models) / 1e6
    print(f"Packed weights, with the drafter's: {weights:.0f} MB")
    print(f"Peak while loading: {peak_since_last_call():.0f} MB\n")

    rows = [["generation", "peak MB", "caches MB", "beyond weights and caches"]]
    for i in range(args.generations):
        prompt = target.encode(prompts[i % len(prompts)].turns[0])
        if args.prompt_tokens:
            prompt = (prompt * args.prompt_tokens)[-args.prompt_tokens :]
        gate = specdec.FixedGate(3)
        result = specdec.generate(
            target, prompt, drafter=drafter, gate=gate, max_tokens=args.max_tokens
        )
        peak, caches = peak_since_last_call(), 0.0
        for model in models:
            cache = model.new_cache()
            cache.fill(len(prompt) + len(result.tokens))
            caches += cache.nbytes / 1e6
            del cache
        peak_since_last_call()
        if i == 0 or (i + 1) % 5 == 0:
            rows.append([f"{x:.0f}" for x in (i + 1, peak, caches, peak - weights - caches)])
    print(format_table(rows, labels=0))
    if result.tokens != specdec.generate(target, prompt, max_tokens=args.max_tokens).tokens:
        raise SystemExit("The last output differs from plain decoding's.")
    print("\nThe last output is identical to plain decoding's.")


if __name__ == "__main__":
    main()
