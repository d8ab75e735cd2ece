"""`generate`, `stream` and `generate_batch`: decoding with the defaults filled in."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from specdec.costs import CostTable, cost_key, find_costs
from specdec.engine import Chunk, Decoder, Drafter, Gate, Generation, Request
from specdec.errors import SpecdecError
from specdec.gates import CostGate
from specdec.sampling import LogitsProcessor, Sampling
from specdec.sampling.rules import Rule
from specdec.target import Prompt, Target


class Options(TypedDict, total=False):
    drafter: Drafter | None
    gate: Gate | None
    costs: CostTable | None
    accept: str
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int
    stop: str | Sequence[str]
    end_tokens: Collection[int] | None
    logits_processors: Sequence[LogitsProcessor]


SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
DECODER_OPTIONS = ("drafter", "gate", "costs", "accept")


def generate(target: Target, prompt: Prompt, **options: Unpack[Options]) -> Generation:
    """Decodes `prompt` to its end. It takes the options of `stream`."""
    return generate_batch(target, [prompt], batch_size=1, **options)[0]


def generate_batch(
    target: Target, prompts: Sequence[Prompt], *, batch_size: int = 8, **options: Unpack[Options]
) -> list[Generation]:
    """Decodes `batch_size` prompts at a time, and returns the results in the prompts' order."""
    if isinstance(prompts, str):
        raise SpecdecError("generate_batch takes a list of prompts. For one, use generate.")
    decoder, requests = _prepare(target, prompts, batch_size, options)
    return decoder.generate(requests)


def stream(target: Target, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Chunk]:
    """Yields a chunk after each round. The last one holds the whole `result`.

    Args:
        prompt: text, chat messages or token ids.
        drafter: by default none, which decodes plainly.
        gate: by default `CostGate`.
        costs: by default the cached table, which is measured on first use.
        accept: the acceptance rule: `match`, `ratio`, `block`, or the lossy `typical`.
        max_tokens: 256 by default.
        temperature, top_k, top_p, min_p, repetition_penalty: by default greedy, and all off.
        seed: with the prompt, keys the draws; 0 by default.
        stop: text that ends the output and is left out of it, or a list of such.
        end_tokens: replaces the model's own.
        logits_processors: called as in mlx-lm, once for each emitted token.
    """
    decoder, requests = _prepare(target, [prompt], 1, options)
    return decoder.stream(requests)


def _prepare(
    target: Target, prompts: Sequence[Prompt], batch_size: int, options: Options
) -> tuple[Decoder, list[Request]]:
    rest: dict[str, Any] = dict(options)
    if unknown := rest.keys() - Options.__optional_keys__:
        raise TypeError(f"Unknown option {min(unknown)!r}. See help(specdec.stream).")
    decoding = {name: rest.pop(name) for name in DECODER_OPTIONS if name in rest}
    sampling = Sampling(**{name: rest.pop(name) for name in SAMPLING_OPTIONS if name in rest})
    stop = rest.get("stop")
    rest["stop"] = [stop] if isinstance(stop, str) else stop or ()
    requests = [Request(target.encode(prompt), sampling=sampling, **rest) for prompt in prompts]
    return make_decoder(target, batch_size=batch_size, **decoding), requests


def make_decoder(
    target: Target,
    drafter: Drafter | None = None,
    gate: Gate | None = None,
    costs: CostTable | None = None,
    *,
    accept: str | Rule = "match",
    batch_size: int = 1,
) -> Decoder:
    """A decoder with the default gate, and with prices if its gate needs them."""
    for given, kind in [(drafter, Drafter), (gate, Gate), (costs, CostTable)]:
        if given is not None and not isinstance(given, kind):
            raise SpecdecError(f"Expected a specdec.{kind.__name__} object, but got {given!r}.")
    gate = gate or CostGate()
    prices = None
    if costs is not None:
        costs.check_fits(cost_key(target))
    if drafter is not None and gate.needs_prices:
        drafter.attach(target)
        measure = partial(find_costs, target, drafter)
        table = costs.with_drafter(drafter.cost_key, measure) if costs else measure()
        prices = table.prices(drafter.cost_key)
    return Decoder(target, drafter, gate, prices, accept=accept, batch_size=batch_size)
