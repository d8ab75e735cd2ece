"""Has the target answer prompts in packed batches, and keeps the hidden states of every row."""

import hashlib
import json
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import mlx.core as mx

from specdec.engine import Decoder, Request
from specdec.engine.drafting import NoDrafting
from specdec.engine.entries import Entry
from specdec.learned.batch import Example
from specdec.progress import progress_bar
from specdec.target import Output, Prompt, Rows, Tap, Target
from specdec.target.model import PREFILL_CHUNK
from specdec.training.shards import AnswersFolder, StoredAnswers

SHARD_PROMPTS = 64


class TapRecorder(NoDrafting):
    """Plain decoding that keeps each request's taps."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        self.taps = tuple(taps)
        self._rows: dict[int, list[dict[Tap, mx.array]]] = defaultdict(list)

    def observe(self, entry: Entry, output: Output) -> None:
        self._rows[entry.sequence.index].append(output.taps)

    def take(self, index: int, rows: int) -> dict[Tap, mx.array]:
        """A pipelined step may have run past the end token, so `rows` says how many are real."""
        return _join(self._rows.pop(index), self.taps, rows)


def collect_answers(
    target: Target,
    prompts: Sequence[tuple[str, Prompt]],
    folder: str | os.PathLike[str],
    taps: Sequence[Tap],
    request: Request,
    *,
    tokens: int | None = None,
    batch_size: int = 32,
) -> StoredAnswers:
    """Makes whatever `folder` still lacks: whole shards, or taps of the shards that it has.

    Args:
        prompts: (category, prompt). They are answered in an order that the request's seed fixes.
        request: everything but the prompt.
        tokens: stops at the first shard that brings prompts and answers to this many tokens.
    """
    target.check_taps(taps)
    prompts = random.Random(request.seed).sample(prompts, len(prompts))
    groups = [prompts[i : i + SHARD_PROMPTS] for i in range(0, len(prompts), SHARD_PROMPTS)]

    used, total = [], 0
    with (
        AnswersFolder(Path(folder), describe_origin(target, prompts, request)) as job,
        progress_bar("Answering", "tokens" if tokens else "shards") as progress,
    ):
        shards = job.shards(len(groups))
        absent = [group for group, shard in zip(groups, shards, strict=True) if not shard.exists]
        fresh = answer_groups(target, absent, taps, request, batch_size)
        for shard in shards:
            if not shard.exists:
                shard.write(next(fresh))
            examples = shard.read()
            if missing := shard.missing(taps):
                shard.write_taps([_with_taps(target, example, missing) for example in examples])
            used.append(shard)
            total += sum(len(example.tokens) for example in examples)
            progress(*((min(total, tokens), tokens) if tokens else (len(used), len(shards))))
            if tokens and total >= tokens:
                break
    return StoredAnswers(used, taps)


def describe_origin(
    target: Target, prompts: Sequence[tuple[str, Prompt]], request: Request
) -> dict[str, object]:
    return {
        "model_revision": target.revision,
        "weights": target.weights,
        "seed": request.seed,
        "prompt_hash": hashlib.sha256(
            json.dumps(prompts, default=lambda x: x.tolist()).encode()
        ).hexdigest()[:16],
        "max_tokens": request.max_tokens,
        "stop": list(request.stop),
        **asdict(request.sampling),
        **({"kv_bits": target.kv_bits} if target.kv_bits else {}),
    }


def answer_groups(
    target: Target,
    groups: Sequence[Sequence[tuple[str, Prompt]]],
    taps: Sequence[Tap],
    request: Request,
    batch_size: int,
    ids: Sequence[str] = (),
) -> Iterator[list[Example]]:
    """Yields each group's examples. The batch stays full from one group into the next."""
    prompts = [prompt for group in groups for prompt in group]
    recorder = TapRecorder(taps)
    chunks = Decoder(target, batch_size=batch_size, observer=recorder).stream(
        replace(request, prompt=target.encode(prompt), sequence_id=ids[i] if ids else None)
        for i, (_, prompt) in enumerate(prompts)
    )
    done: dict[int, Example] = {}
    first = 0
    for group in groups:
        wanted = range(first, first := first + len(group))
        while not all(index in done for index in wanted):
            chunk = next(chunk for chunk in chunks if chunk.result)
            assert chunk.result is not None
            prompt = chunk.result.prompt_tokens
            tokens = prompt + chunk.result.tokens
            rows = recorder.take(chunk.index, len(tokens) - 1)
            done[chunk.index] = Example(tokens, len(prompt), rows, prompts[chunk.index][0])
        yield [done.pop(index) for index in wanted]


def _with_taps(target: Target, example: Example, taps: Sequence[Tap]) -> Example:
    """Reads a finished answer again, which is quicker than writing it was."""
    cache, fed, pieces = target.new_cache(), example.tokens[:-1], []
    for start in range(0, len(fed), PREFILL_CHUNK):
        (output,) = target.forward([Rows(cache, fed[start : start + PREFILL_CHUNK], 0)], taps)
        cache.commit()
        mx.eval(output.taps, cache.state)
        pieces.append(output.taps)
    return replace(example, taps=_join(pieces, taps, len(fed)))


def _join(pieces: list[dict[Tap, mx.array]], taps: Sequence[Tap], rows: int) -> dict[Tap, mx.array]:
    joined = {t: mx.concatenate([p[t] for p in pieces])[:rows] for t in taps}
    mx.eval(joined)  # frees the passes' arrays
    return joined
