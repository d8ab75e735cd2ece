"""Has the target answer prompts in packed batches, and keeps the hidden states of every row."""

import hashlib
import json
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.chat.media import media_of
from specdec.chat.template import FIXED_DAY
from specdec.engine import Engine, Request
from specdec.errors import SpecdecError
from specdec.learned.batch import Example
from specdec.store.job import hold
from specdec.system.progress import progress_bar
from specdec.target import PrefixCache, Prompt, Tap, Target
from specdec.training.group import Group, check_shared
from specdec.training.shards import AnswersFolder, Shard, StoredAnswers

SHARD_PROMPTS = 64
PREFIX_BYTES = 2**28
OF_TARGET = ("model_revision", "model_digest", "weights", "kv_bits")  # keys of an origin
NO_IMAGES = "Training takes prompts of text. Leave their images out, with data.ignore=image."


def collect_answers(
    target: Target,
    prompts: Sequence[tuple[str, Prompt]],
    folder: str | os.PathLike[str],
    taps: Sequence[Tap],
    request: Request,
    *,
    tokens: int | None = None,
    batch_size: int = 32,
    group: Group | None = None,
) -> StoredAnswers:
    """Makes whatever `folder` still lacks: whole shards, or taps of the shards that it has.

    Args:
        prompts: (category, prompt). They are answered in an order that the request's seed fixes.
            With none, it takes the answers that the folder has.
        request: everything but the prompt.
        tokens: stops at the first shard that brings prompts and answers to this many tokens.
        group: its processes take the shards in turn.
    """
    target.check_taps(taps)
    prompts = random.Random(request.seed).sample(prompts, len(prompts))
    group = group or Group()
    job = AnswersFolder(Path(folder), origin_of(target, prompts, request, Path(folder)))
    parts = [prompts[i : i + SHARD_PROMPTS] for i in range(0, len(prompts), SHARD_PROMPTS)]
    parts = parts or [[] for _ in range(job.written)]
    shards, used, total = job.shards(len(parts)), list[Shard](), 0
    with (
        hold(job) if group.leads else nullcontext(),
        progress_bar("Answering", "tokens" if tokens else "shards") as progress,
    ):
        if group.leads:
            job.prepare()
        group.from_leader()
        check_shared(job.first_file)
        absent = [not shard.exists for shard in shards]
        if any(absent) and not prompts:
            raise SpecdecError(
                f"{shards[absent.index(True)].folder} has lost its answers. Copy it again, or give "
                "the prompts as data.path=."
            )
        changes = [
            is_absent or bool(shard.missing(taps))
            for is_absent, shard in zip(absent, shards, strict=True)
        ]
        ours = slice(group.rank, None, group.size)
        fresh = answer_groups(
            target, list(compress(parts[ours], absent[ours])), taps, request, batch_size
        )
        group.from_leader()  # all have looked before any writes
        for number, shard in enumerate(shards):
            if number % group.size == 0:
                for assigned in shards[number + group.rank : number + group.rank + 1]:
                    _complete(assigned, target, taps, fresh)
                group.from_leader()
                for i in range(number, min(number + group.size, len(shards))):
                    if changes[i] and group.leads:
                        job.record(shards[i])
            used.append(shard)
            total += sum(len(example.tokens) for example in shard.read())
            progress(*((min(total, tokens), tokens) if tokens else (len(used), len(shards))))
            if tokens and total >= tokens:
                break
    return StoredAnswers(used, taps)


def _complete(
    shard: Shard, target: Target, taps: Sequence[Tap], fresh: Iterator[list[Example]]
) -> None:
    if not shard.exists:
        shard.write(next(fresh))
    if missing := shard.missing(taps):
        shard.write_taps([_with_taps(target, example, missing) for example in shard.read()])


def origin_of(
    target: Target, prompts: Sequence[tuple[str, Prompt]], request: Request, folder: Path
) -> dict[str, object]:
    """With no prompts, only the target is ours to say. The folder says the rest."""
    ours = describe_origin(target, prompts, request)
    if prompts:
        return ours
    job = AnswersFolder(folder, ours)
    if not job.written or (saved := job.saved_options()) is None:
        raise SpecdecError(
            f"Training needs prompts, since {folder} holds no answers. Give data.path=FILE."
        )
    return {**saved, **{key: ours.get(key) for key in OF_TARGET if key in ours or key in saved}}


def describe_origin(
    target: Target, prompts: Sequence[tuple[str, Prompt]], request: Request
) -> dict[str, object]:
    return {
        "model_revision": target.revision,
        "model_digest": target.digest,
        "weights": target.weights,
        "seed": request.seed,
        "prompt_hash": hashlib.sha256(json.dumps(prompts, default=_as_list).encode()).hexdigest()[
            :16
        ],
        "max_tokens": request.max_tokens,
        "stop": list(request.stops),
        **request.sampling.saved(),
        **(
            {"template_kwargs": _as_data(request.template_kwargs)}
            if request.template_kwargs
            else {}
        ),
        **({"kv_bits": target.kv_bits} if target.kv_bits else {}),
    }


def _as_list(part: Any) -> Any:
    if not hasattr(part, "tolist"):
        raise SpecdecError(NO_IMAGES)
    return part.tolist()


def _as_data(variables: object) -> object:
    """The value as it would be read back from the answers' index."""
    try:
        return json.loads(json.dumps(variables))
    except TypeError as error:
        raise SpecdecError(f"Training saves template_kwargs ({error}). Give plain data.") from None


def answer_groups(
    target: Target,
    groups: Sequence[Sequence[tuple[str, Prompt]]],
    taps: Sequence[Tap],
    request: Request,
    batch_size: int,
) -> Iterator[list[Example]]:
    """Yields each group's examples. The batch stays full from one group into the next."""
    prefixes = PrefixCache(target, PREFIX_BYTES)  # mostly for the chat template's start
    engine = Engine(target, batch_size=batch_size, taps=taps, prefix_cache=prefixes)
    prompts = chain(*groups)
    categories: list[str] = []  # by request id
    done: dict[int, Example] = {}
    first, running, variables = 0, 0, {**FIXED_DAY, **(request.template_kwargs or {})}
    for group in groups:
        wanted = range(first, first := first + len(group))
        while not all(id in done for id in wanted):
            for category, prompt in islice(prompts, batch_size - running):
                engine.add(replace(request, prompt=prompt, template_kwargs=variables))
                categories.append(category)
                running += 1
            for chunk in engine.step():
                if chunk.error:
                    raise chunk.error
                if result := chunk.result:
                    if media_of(result.prompt_tokens):
                        raise SpecdecError(NO_IMAGES)
                    tokens, length = result.prompt_tokens + result.tokens, len(result.prompt_tokens)
                    done[chunk.id] = Example(tokens, length, result.taps, categories[chunk.id])
                    running -= 1
        yield [done.pop(id) for id in wanted]


def _with_taps(target: Target, example: Example, taps: Sequence[Tap]) -> Example:
    """Reads a finished answer again, which is quicker than writing it was."""
    output = target.prefill(target.new_cache(), example.tokens[:-1], taps)
    mx.eval(output.taps)
    return replace(example, taps=output.taps)
