"""Decoding speed beside another install of specdec, such as the last release's.

Each runs this file as a worker, with only public names, and they take turns at each prompt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import drafters
import specdec

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))


class Answer(NamedTuple):
    tokens: list[int]
    seconds: float  # after the first token


def work(case: str, kernels: str, costs: str) -> None:
    """Answers each line of options with an `Answer`."""
    options: dict[str, Any] = {}
    if case == "plain":
        target = specdec.load_target(SMALL, weights="q8", kernels=kernels)
    else:  # experiment=headline, in formats that every release has
        target = specdec.load_target(LARGE, weights="q4", kernels=kernels)
        small = drafters.ModelDrafter(SMALL, "q4+embed_tokens:q6", prompt_tokens=96)
        options["drafter"] = drafters.MixDrafter([drafters.NgramDrafter(), small], enough=0.5)
        if not Path(costs).exists():  # both gates get the same prices
            specdec.tune(target, options["drafter"]).save(costs)
        options["costs"] = specdec.CostTable.load(costs)
    for line in sys.stdin:
        chunks = specdec.stream(target, **json.loads(line), **options)
        tokens, started = list(next(chunks).tokens), perf_counter()
        for chunk in chunks:
            tokens, seconds = tokens + chunk.tokens, perf_counter() - started
        print(json.dumps([tokens, seconds if len(tokens) > 1 else 0]), flush=True)


def take_turns(
    pythons: list[str], first: int, arguments: list[str], requests: list[dict[str, Any]]
) -> list[list[Answer]]:
    """Each install's answers, from a new pair of workers. `first` starts, and answers first."""
    workers: dict[int, subprocess.Popen[str]] = {}

    def ask(side: int, request: dict[str, Any]) -> Answer:
        worker = workers[side]
        assert worker.stdin and worker.stdout
        print(json.dumps(request), file=worker.stdin, flush=True)
        return Answer(*json.loads(worker.stdout.readline()))

    for side in (first, 1 - first):
        command = [pythons[side], "-P", __file__, "--work", *arguments]
        workers[side] = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        ask(side, requests[0] | {"max_tokens": 16})  # loads and warms up
    answers: list[list[Answer]] = [[], []]
    for number, request in enumerate(requests, start=first):
        for side in (number % 2, 1 - number % 2):
            answers[side].append(ask(side, request))
    for worker in workers.values():
        worker.communicate()
    return answers


def rate(answers: list[Answer]) -> float:
    return sum(len(a.tokens) - 1 for a in answers) / sum(a.seconds for a in answers)


def describe(pairs: list[list[list[Answer]]]) -> str:
    """A process can be a percent faster than its twin, so the interval is over pairs of them."""
    logs = [np.log(rate(ours) / rate(theirs)) for theirs, ours in pairs]
    low, high = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    theirs, ours = ([answer for pair in pairs for answer in pair[side]] for side in (0, 1))
    same = sum(a.tokens == b.tokens for a, b in zip(theirs, ours, strict=True))
    return (
        f"{rate(theirs):.1f} tokens/s there, and {rate(ours):.1f} here: "
        f"{np.exp(np.mean(logs)):.3f}x ({low:.3f} to {high:.3f}), "
        f"with {same} of {len(ours)} outputs the same"
    )


def main() -> None:
    from specdec import read_prompts

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the Python of the other install")
    parser.add_argument("--cases", nargs="+", default=["plain", "headline"])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=8, help="each gets a quarter of the prompts")
    args = parser.parse_args()
    requests = [
        {"prompt": conversation.turns[0], "max_tokens": args.max_tokens, "temperature": temperature}
        for temperature in (0.0, 0.7)
        for conversation in read_prompts()
    ]
    pythons, shares = [args.other, sys.executable], range(args.pairs)
    with tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            arguments = [case, args.kernels, f"{folder}/costs.json"]
            pairs = [take_turns(pythons, i % 2, arguments, requests[i % 4 :: 4]) for i in shares]
            print(f"{case}: {describe(pairs)}", flush=True)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
