"""What weight formats lose against the checkpoint, on prompts and on the checkpoint's answers."""

import argparse

import numpy as np

import specdec
from experiments.benchmarks.common import distance, smollm2
from specdec.analysis.tables import format_table
from specdec.prompts import read_prompts, select_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of prompts that no format was calibrated on")
    parser.add_argument("--model", default=smollm2("1.7B"), help="a hub name or a folder")
    parser.add_argument("--weights", nargs="+", default=["q4", "q4-calibrated"])
    parser.add_argument("--limit", type=int, default=12)
    parser.add_argument("--characters", type=int, default=500, help="of each first turn")
    args = parser.parse_args()
    chosen = select_prompts(read_prompts(args.prompts), limit=args.limit)
    exact = specdec.load_target(args.model)
    prompts = [conversation.turns[0][: args.characters] for conversation in chosen]
    answers = specdec.generate_batch(exact, prompts, max_tokens=64, batch_size=len(prompts))
    texts = [answer.prompt_tokens + answer.tokens for answer in answers]
    # The template's start is left out, since calibration saw it too.
    shared = next(i for i, tokens in enumerate(zip(*texts, strict=False)) if len(set(tokens)) > 1)

    def logits(target: specdec.Target) -> np.ndarray:
        return np.vstack([target.logits(text[:-1], len(text) - 1 - shared) for text in texts])

    reference, rows = logits(exact), [["weights", "MB", "KL", "same top token"]]
    for name in args.weights:
        target = specdec.load_target(args.model, weights=name)
        found, size = distance(reference, logits(target)), target.network.nbytes / 1e6
        rows.append([name, f"{size:.0f}", f"{found['kl']:.4f}", f"{found['top_1']:.1%}"])
    print(f"{format_table(rows)}\n\nOver {len(reference):,} positions.")


if __name__ == "__main__":
    main()
