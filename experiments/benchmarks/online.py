"""Tokens a round of the shipped MTP head, frozen and learning, on a task that it has not seen.

The learning head decodes each group of prompts before it learns from them. The frozen one is then
run along the same answers, which gives the count that it would get live.
"""

from pathlib import Path
from time import process_time

import numpy as np

import specdec
from drafters import MtpDrafter
from experiments.benchmarks.common import load, make_parser
from specdec.learned import Example
from specdec.training.acceptance import measure_acceptance

TASK = (
    "Write a multiple-choice quiz question about this sentence, with four options and the answer."
)
WIDTH, MAX_TOKENS, GROUP = 4, 64, 10


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8a8")
    parser.add_argument("sentences", type=Path, help="NTREX's newstest2019-src.eng.txt")
    parser.add_argument("--prompts", type=int, default=300, help="from its first lines")
    args = parser.parse_args()
    lines = args.sentences.read_text(encoding="utf-8").splitlines()[: args.prompts]
    target, frozen, online = load(args), MtpDrafter(), specdec.OnlineDrafter(MtpDrafter())
    frozen.attach(target)
    engine = specdec.Engine(
        target, online, specdec.FixedGate(WIDTH), batch_size=GROUP, taps=["final"]
    )

    print("prompts,tokens,frozen_rounds,online_rounds,learning_cpu_seconds,longest_piece_ms")
    for first in range(0, len(lines), GROUP):
        group = lines[first : first + GROUP]
        answers = engine.generate(
            specdec.Request(f"{TASK}\n\n{line}", MAX_TOKENS) for line in group
        )
        examples = [
            Example(a.prompt_tokens + a.tokens, len(a.prompt_tokens), a.taps) for a in answers
        ]
        rounds = [round for answer in answers for round in answer.rounds]
        tokens = sum(round.emitted for round in rounds)
        frozen_rounds = (
            tokens / measure_acceptance(frozen, target, examples, WIDTH).tokens_per_round
        )
        pieces = _time_learning(online)
        counts = f"{first + len(group)},{tokens},{frozen_rounds:.0f},{len(rounds)}"
        print(f"{counts},{pieces.sum():.1f},{1000 * pieces.max():.0f}", flush=True)


def _time_learning(drafter: specdec.Drafter) -> np.ndarray:
    """The CPU seconds between its looks for a request."""
    times = [process_time()]

    def is_needed() -> bool:
        times.append(process_time())
        return False

    drafter.learn(is_needed)
    return np.diff([*times, process_time()])


if __name__ == "__main__":
    main()
