"""What each weight format and each cache loses against float32, and what its passes cost."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import specdec
from experiments.benchmarks.common import distance, interleaved, smollm2
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.costs.timers import VerifyTimer
from specdec.kernels import Matrix
from specdec.weights import Converter

MODEL = smollm2("360M")
ROWS = (1, 4, 8, 16)
LONG_CONTEXT, SCORED = 4000, 512


def measure_weights(names: list[str], prompts: list[str]) -> dict[str, Any]:
    """On the prompts, and on float32's answers to them."""
    exact = specdec.load_target(MODEL, weights="f32")
    answers = specdec.generate_batch(exact, prompts, max_tokens=64)
    texts = [answer.prompt_tokens + answer.tokens for answer in answers]
    reference, count = np.vstack([exact.logits(text) for text in texts]), exact.network.nbytes / 4
    targets = {name: specdec.load_target(MODEL, weights=name) for name in names}
    found = {
        name: distance(reference, np.vstack([target.logits(text) for text in texts]))
        | {"bits": 8 * target.network.nbytes / count, "mlp_error": _mlp_error(name)}
        for name, target in targets.items()
    }
    return _with_costs(found, targets, 128)


def measure_caches(long_prompt: str) -> dict[str, Any]:
    """With q8 weights, on the last positions of a long prompt."""
    exact = specdec.load_target(MODEL, weights="f32")
    tokens = exact.encode(long_prompt)
    reference = np.array(exact.logits(tokens, last=SCORED))
    targets = {
        str(b or 16): specdec.load_target(MODEL, weights="q8", kv_bits=b) for b in (None, 8, 4)
    }
    found = {}
    for name, target in targets.items():
        (cache := target.new_cache()).fill(LONG_CONTEXT)
        found[name] = distance(reference, np.array(target.logits(tokens, last=SCORED)))
        found[name]["megabytes"] = cache.nbytes / 1e6
    return _with_costs(found, targets, LONG_CONTEXT)


def _with_costs(
    found: dict[str, Any], targets: dict[str, specdec.Target], context: int
) -> dict[str, Any]:
    timers = {name: VerifyTimer(target) for name, target in targets.items()}
    jobs = {(name, rows): partial(timers[name], context, rows) for rows in ROWS for name in timers}
    times = interleaved(jobs, repeats=9)
    return {
        name: found[name] | {"ms": {rows: times[name, rows] for rows in ROWS}} for name in found
    }


def _mlp_error(name: str) -> float:
    """The squared error over the squared weights, in the MLPs of every eighth layer."""
    layers, converter = find_checkpoint(MODEL).open_model()[0].layers, Converter(name, 2)
    error = total = 0.0
    for mlp in (layer.mlp for layer in layers[::8]):
        for weight in (part.weight for part in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)):
            coded = converter.convert(Matrix(weight), path="layers.0.mlp.part")
            found = Converter("f32").convert(coded).weight
            error += float(mx.square(found - weight).sum())
            total += float(mx.square(weight.astype(mx.float32)).sum())
    return error / total
