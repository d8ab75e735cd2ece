"""`generate` and `stream`: one prompt, with the defaults filled in."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypedDict, Unpack

from specdec.costs import CostTable, cost_key, find_costs
from specdec.engine import Chunk, Decoder, Drafter, Gate, Generation, Request
from specdec.gates import CostGate
from specdec.sampling import LogitsProcessor, Sampling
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


def generate(target: Target, prompt: Prompt, **options: Unpack[Options]) -> Generation:
    """Decodes `prompt` to its end. It takes the options of `stream`."""
    (result,) = (chunk.result for chunk in stream(target, prompt, **options) if chunk.result)
    return result


def stream(
    target: Target,
    prompt: Prompt,
    *,
    drafter: Drafter | None = None,
    gate: Gate | None = None,
    costs: CostTable | None = None,
    accept: str = "match",
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    end_tokens: Collection[int] | None = None,
    logits_processors: Sequence[LogitsProcessor] = (),
) -> Iterator[Chunk]:
    """Yields a chunk after each round. The last one holds the whole `result`.

    Args:
        prompt: text, chat messages or token ids.
        drafter: none decodes plainly.
        gate: by default `CostGate`.
        costs: by default the cached table, which is measured on first use.
        stop: text that ends the output, and is left out of it.
        end_tokens: replaces the model's own.
        logits_processors: called as in mlx-lm, once for each emitted token.
    """
    request = Request(
        prompt=target.encode(prompt),
        max_tokens=max_tokens,
        sampling=Sampling(temperature, top_k, top_p, min_p, repetition_penalty),
        seed=seed,
        stop=[stop] if isinstance(stop, str) else stop,
        end_tokens=end_tokens,
        logits_processors=logits_processors,
    )
    return make_decoder(target, drafter, gate, costs, accept=accept).stream([request])


def make_decoder(
    target: Target,
    drafter: Drafter | None = None,
    gate: Gate | None = None,
    costs: CostTable | None = None,
    *,
    accept: str = "match",
    batch_size: int = 1,
) -> Decoder:
    """A decoder with the default gate, and with prices if its gate needs them."""
    gate = gate or CostGate()
    prices = None
    if costs is not None:
        costs.check_fits(cost_key(target))
    if drafter is not None and gate.needs_prices:
        drafter.attach(target)
        prices = (costs or find_costs(target, drafter)).prices(drafter.cost_key)
    return Decoder(target, drafter, gate, prices, accept=accept, batch_size=batch_size)
