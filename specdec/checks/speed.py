"""Times our plain decoding beside mlx-lm's."""

from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from statistics import median
from time import perf_counter

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generate_step
from mlx_lm.utils import quantize_model

from specdec.checkpoints.adapter import open_adapted
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.engine import Engine, Request
from specdec.system.memory import memory_size
from specdec.target import Target
from specdec.weights import Converter
from specdec.weights.formats.floats import Floats

REPEATS = 3
USABLE_SHARE = 0.8  # the weights may fill this share of the memory
SECONDS_A_REPEAT = 4.0  # stock MLX on a CPU can take longer than this for one token


def plain_speeds(
    load: Callable[[], Target], unload: Callable[[], None], request: Request
) -> tuple[float, float]:
    """Tokens a second of our plain decoding and of mlx-lm's, at the same bits.

    They take turns if both models fit in memory. Otherwise ours goes first, and is then unloaded.
    """
    name, weights, size = load().source, load().weights, load().network.nbytes
    adapter, max_tokens = load().options["adapter"], request.max_tokens
    prompt = load().encode(request.prompt)[-8:]

    def ours() -> float:
        return _rate(Engine(load()).stream([Request(prompt, max_tokens, end_tokens=())]))

    our_rates, their_rates = list[float](), list[float]()
    if 2 * size > USABLE_SHARE * memory_size():
        our_rates = [ours() for _ in range(REPEATS)]
        unload()
    model = load_with_mlx_lm(name, weights, adapter)
    for _ in range(REPEATS):
        if len(our_rates) < REPEATS:
            our_rates.append(ours())
        their_rates.append(_rate(generate_step(mx.array(prompt), model, max_tokens=max_tokens)))
    return median(our_rates), median(their_rates)


def _rate(tokens: Iterator[object]) -> float:
    """The clock starts at the first token, which is not counted."""
    next(tokens)
    started, count, elapsed = perf_counter(), 0, 0.0
    for _ in tokens:
        count, elapsed = count + 1, perf_counter() - started
        if elapsed > SECONDS_A_REPEAT and count >= 3:
            break
    mx.synchronize()
    return count / elapsed


def load_with_mlx_lm(name: str, weights: str, adapter: str | None = None) -> nn.Module:
    model, config, _ = open_adapted(find_checkpoint(name), adapter)
    format = Converter(weights).base
    if isinstance(format, Floats):
        model.set_dtype(format.dtype)
    elif format and "quantization" not in config:  # mlx-lm's own, at the same bits
        with redirect_stdout(None):
            quantize_model(model, config, group_size=64, bits=format.bits)
    mx.eval(model.parameters())
    return model
