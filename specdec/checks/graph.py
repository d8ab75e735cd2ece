"""Checks that an exported graph keeps one cache through passes of every kind."""

from dataclasses import replace
from typing import cast

import mlx.core as mx
import numpy as np

from specdec.target import Rows, Target
from specdec.target.graphs.network import GraphNetwork

TOLERANCE = 0.05  # of the logits' range. float16 moves them far less, and a lost cache far more
PROMPT_TOKENS, PATH = 24, [0, 2, 3]


def graph_errors(target: Target, prompt: list[int]) -> dict[str, float]:
    """How far its logits in mixed passes are from others, as a share of their range.

    The comparison with one pass shows whether the functions of a Core ML package share their state.
    """
    assert target.graph
    tokens = np.resize(prompt, min(PROMPT_TOKENS, target.context_length - 4)).tolist()
    found = _in_mixed_passes(target, tokens)
    expected = {"those of one pass": target.logits(tokens, len(found))}
    if reference := target.graph.reference():
        network = cast(GraphNetwork, target.network).with_graph(reference)
        expected["the evaluator's"] = replace(target, network=network).logits(tokens, len(found))
    return {name: _error(found, logits) for name, logits in expected.items()}


def _in_mixed_passes(target: Target, tokens: list[int]) -> mx.array:
    """The last five tokens' logits, from a step, a tree with a rejected branch, and a step."""
    *prompt, first, root, child, leaf, last = tokens
    target.prefill(cache := target.new_cache(), prompt)
    before = target.prefill(cache, [first], logits=1).logits
    (tree,) = target.forward([Rows(cache, [root, last, child, leaf], parents=[-1, 0, 0, 2])])
    cache.commit(PATH)
    after = target.prefill(cache, [last], logits=1).logits
    return mx.concatenate([before, tree.logits[mx.array(PATH)], after])


def _error(found: mx.array, expected: mx.array) -> float:
    """Logits that are no numbers count as wrong by their whole range."""
    error = mx.abs(found - expected).max() / (expected.max() - expected.min())
    return float(mx.nan_to_num(error, 1.0, 1.0))
