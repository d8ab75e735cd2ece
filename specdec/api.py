"""`generate`, `stream` and `generate_batch`: an engine and its requests, from keyword options."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict, Unpack, overload

from specdec.chat.encoding import with_images
from specdec.costs import CostTable
from specdec.engine import Chunk, Engine, Generation, Request
from specdec.engine.grammar import Grammar
from specdec.errors import SpecdecError
from specdec.sampling import AcceptRule, LogitsProcessor, Sampling
from specdec.speculation import Constraint, Drafter, Gate
from specdec.target import PrefixCache, Prompt, Target


class DecodingOptions(TypedDict, total=False):
    drafter: Drafter | None
    gate: Gate | None
    costs: CostTable | None
    accept: str | AcceptRule
    prefix_cache: PrefixCache | None
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    end_tokens: Collection[int] | None
    logits_processors: Sequence[LogitsProcessor]
    json_schema: Mapping[str, Any] | None
    regex: str | None
    constraint: Constraint | None
    logprobs: int | None
    template_kwargs: Mapping[str, Any] | None
    images: Sequence[Any] | None


ENGINE_OPTIONS = ("drafter", "gate", "costs", "accept", "prefix_cache")
SAMPLING_OPTIONS = tuple(field.name for field in fields(Sampling))
GRAMMAR_OPTIONS = ("json_schema", "regex")
SAMPLES_TOGETHER = 32  # the batch size for the `n` samples of one prompt


@overload
def generate(target: Target, prompt: Prompt, **options: Unpack[DecodingOptions]) -> Generation: ...
@overload
def generate(
    target: Target, prompt: Prompt, *, n: int, **options: Unpack[DecodingOptions]
) -> list[Generation]: ...
def generate(
    target: Target, prompt: Prompt, *, n: int | None = None, **options: Unpack[DecodingOptions]
) -> Generation | list[Generation]:
    """Decodes `prompt` to its end. It takes the options of `stream`, and with `n` gives a list."""
    return generate_batch(target, [prompt], batch_size=SAMPLES_TOGETHER, n=n, **options)[0]


def generate_batch(
    target: Target,
    prompts: Sequence[Prompt],
    *,
    batch_size: int = 8,
    n: int | None = None,
    **options: Unpack[DecodingOptions],
) -> list[Any]:
    """Decodes `batch_size` sequences at a time, and returns what `generate` would for each."""
    if isinstance(prompts, str | Mapping):
        raise SpecdecError("generate_batch takes a list of prompts. For one, use generate.")
    engine, requests = _prepare(target, prompts, batch_size, n, options)
    results = engine.generate(requests)
    return results if n is None else [results[i : i + n] for i in range(0, len(results), n)]


def stream(
    target: Target, prompt: Prompt, *, n: int | None = None, **options: Unpack[DecodingOptions]
) -> Iterator[Chunk]:
    """Yields a chunk after each round. The last one holds the whole `result`.

    Args:
        prompt: text, chat messages or token ids. A last assistant message is continued.
        template_kwargs: variables for the chat template, such as `enable_thinking` or `tools`.
        images: files, bytes or PIL images, which go before the user's last message.
        drafter: by default none, which decodes plainly.
        gate: by default `CostGate`.
        costs: by default the cached table, which is measured on first use.
        accept: `match` by default. Or `ratio`, `block`, `recursive`, `traversal`, the lossy
            `typical`, or an `AcceptRule`.
        prefix_cache: a `PrefixCache`, so that a prompt can start from an earlier call's cache.
        max_tokens: 256 by default.
        temperature, top_k, top_p, min_p, repetition_penalty: by default greedy, and all off.
        presence_penalty, frequency_penalty: as OpenAI's, from -2 to 2, on the output's tokens.
        seed: with the prompt, keys the draws; 0 by default.
        stop: text that ends the output and is left out of it, or a list of such.
        end_tokens: replaces the model's own.
        logits_processors: called as in mlx-lm, once for each emitted token.
        json_schema, regex, constraint: one of these holds the output to a grammar.
        logprobs: gives each token's log-probability, and those of this many likeliest tokens.
        n: so many samples from one prefill. `chunk.sample` tells them apart.
    """
    engine, requests = _prepare(target, [prompt], SAMPLES_TOGETHER, n, options)
    return engine.stream(requests)


def _prepare(
    target: Target,
    prompts: Sequence[Prompt],
    batch_size: int,
    n: int | None,
    options: DecodingOptions,
) -> tuple[Engine, list[Request]]:
    rest: dict[str, Any] = dict(options)
    if unknown := rest.keys() - DecodingOptions.__optional_keys__:
        raise TypeError(f"Unknown option {min(unknown)!r}. See help(specdec.stream).")
    engine, sampling, grammar = (
        {name: rest.pop(name) for name in names if name in rest}
        for names in (ENGINE_OPTIONS, SAMPLING_OPTIONS, GRAMMAR_OPTIONS)
    )
    if any(value is not None for value in grammar.values()):
        if rest.get("constraint") is not None:
            raise SpecdecError("Both a grammar and a constraint are given. Leave one out.")
        rest["constraint"] = Grammar(**grammar)
    rest |= {"sampling": Sampling(**sampling), "n": 1 if n is None else n}
    variables, images = rest.pop("template_kwargs", None), rest.pop("images", None)
    prompts = [with_images(prompt, images) for prompt in prompts]
    requests = [Request(target.encode(prompt, variables), **rest) for prompt in prompts]
    return Engine(target, batch_size=batch_size, **engine), requests
