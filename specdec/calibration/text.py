"""The text to calibrate on: prompts, and the model's own answers to them.

Calibration is a step of loading a target, so it lies below the engine and has a decoding loop of
its own. That loop also stops after every pass, so that the recorded activations can be freed.
"""

import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specdec.chat.encoding import Encoder
from specdec.kernels import Filters
from specdec.system.progress import progress_bar
from specdec.target import Rows, Target

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.txt")  # model-written, and in no evaluation set
ANSWER_TOKENS, LONGEST_PROMPT = 160, 1024
MAX_TOKENS = 12_288  # the prompts and answers have this many together
BATCH_TOKENS = 3_072  # the caches hold this many at once, which bounds the memory
SAMPLING = Filters(temperature=0.8, top_p=0.95)  # greedy text falls into loops


class Text(NamedTuple):
    tokens: list[int]
    prompt_length: int


def calibration_prompts(encode: Encoder, file: str | os.PathLike[str] | None) -> list[list[int]]:
    """A seeded sample of the file's first turns, or of our own. A long one loses its middle."""
    if file is None:
        found = BUILT_IN.read_text(encoding="utf-8").splitlines()
    else:
        from specdec.prompts import read_prompts  # imported late, since it loads Arrow

        found = [conversation.prompt() for conversation in read_prompts(file)]
    prompts, total = [], 0
    half = LONGEST_PROMPT // 2
    for prompt in map(encode, random.Random(0).sample(found, len(found))):
        prompts.append(prompt[:half] + prompt[half:][-half:])
        total += len(prompts[-1]) + ANSWER_TOKENS
        if total >= MAX_TOKENS:
            log.info("Calibration needs only %d of the %d prompts.", len(prompts), len(found))
            break
    return prompts


def write_answers(
    target: Target, prompts: Sequence[list[int]], after_pass: Callable[[], None] = lambda: None
) -> list[Text]:
    texts, done = [Text(list(prompt), len(prompt)) for prompt in prompts], 0
    keys = random.Random(0)
    with progress_bar("Writing calibration text", "tokens") as progress:
        for batch in _batches(texts):
            live = [(text.tokens, target.new_cache()) for text in batch]
            for tokens, cache in live:
                target.prefill(cache, tokens[:-1])
                after_pass()
            for _ in range(ANSWER_TOKENS):
                outputs = target.forward([Rows(c, t[-1:]) for t, c in live]) if live else []
                for (tokens, cache), output in zip(live, outputs, strict=True):
                    drawn = target.kernels.sample(output.logits, [keys.getrandbits(64)], SAMPLING)
                    tokens += np.asarray(drawn).tolist()
                    cache.commit()
                after_pass()
                live = [(tokens, cache) for tokens, cache in live if _goes_on(target, tokens)]
                done += len(batch)
                progress(done, len(texts) * ANSWER_TOKENS)
    return texts


def _goes_on(target: Target, tokens: list[int]) -> bool:
    return tokens[-1] not in target.end_tokens and len(tokens) < target.context_length


def _batches(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    count = max(1, BATCH_TOKENS // (max(text.prompt_length for text in texts) + ANSWER_TOKENS))
    return (texts[first : first + count] for first in range(0, len(texts), count))
