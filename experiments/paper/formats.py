"""What each weight format loses against float32, and what its passes cost."""

from functools import partial
from typing import Any

import numpy as np

import specdec
from experiments.benchmarks.common import distance, interleaved, smollm2
from specdec.costs.timers import VerifyTimer

MODEL = smollm2("360M")
ROWS = (1, 4, 8, 16)
CONTEXT = 128


def measure_weights(names: list[str], prompts: list[str]) -> dict[str, Any]:
    """On the prompts, and on float32's answers to them."""
    exact = specdec.load_target(MODEL, weights="f32")
    answers = specdec.generate_batch(exact, prompts, max_tokens=64)
    texts = [answer.prompt_tokens + answer.tokens for answer in answers]
    reference, count = np.vstack([exact.logits(text) for text in texts]), exact.network.nbytes / 4
    targets = {name: specdec.load_target(MODEL, weights=name) for name in names}
    timers = {name: VerifyTimer(target) for name, target in targets.items()}
    jobs = {(name, rows): partial(timers[name], CONTEXT, rows) for rows in ROWS for name in timers}
    times = interleaved(jobs, repeats=9)
    return {
        name: distance(reference, np.vstack([target.logits(text) for text in texts]))
        | {"bits": 8 * target.network.nbytes / count, "ms": {n: times[name, n] for n in ROWS}}
        for name, target in targets.items()
    }
