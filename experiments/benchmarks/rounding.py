"""What weight formats lose against the checkpoint, on prompts and on the checkpoint's answers."""

import argparse

import numpy as np

import specdec
from experiments.benchmarks.common import distance, smollm2
from specdec import read_prompts
from specdec.report.tables import format_table

LIMIT, CHARACTERS = 12, 500


def unseen_texts(
    exact: specdec.Target, file: str, limit: int = LIMIT, characters: int = CHARACTERS
) -> tuple[list[list[int]], int]:
    """Prompts with their answers, and the length of the template's start. That is to be left out,
    since calibration saw it too."""
    prompts = [c.turns[0][:characters] for c in read_prompts(file, limit=limit)]
    answers = specdec.generate_batch(exact, prompts, max_tokens=64, batch_size=len(prompts))
    texts = [answer.prompt_tokens + answer.tokens for answer in answers]
    columns = enumerate(zip(*texts, strict=False))
    return texts, next(i for i, tokens in columns if len(set(tokens)) > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of prompts that no format was calibrated on")
    parser.add_argument("--model", default=smollm2("1.7B"), help="a hub name or a folder")
    parser.add_argument("--weights", nargs="+", default=["q4", "q4-calibrated"])
    parser.add_argument("--limit", type=int, default=LIMIT)
    parser.add_argument("--characters", type=int, default=CHARACTERS, help="of each first turn")
    args = parser.parse_args()
    exact = specdec.load_target(args.model)
    texts, shared = unseen_texts(exact, args.prompts, args.limit, args.characters)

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
