"""The layers of a block drafter.

The target's taps give the keys and values of the context. A block is the anchor and some mask
tokens; it attends to the context and to itself, and is dropped after its pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from drafters.block.config import BlockConfig
from drafters.growth import Growth
from drafters.layers import Layer, Shape
from drafters.published import read_embedding, read_head
from specdec.learned import Weights


class BlockBody:
    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        settings, shape = config.settings, config.layers[0]
        self.config, self.kernels = config, weights.kernels
        self._fc = weights.tap_projection("fc", shape.hidden, config.taps)
        self._context_norm = shape.norm(weights, "hidden_norm")
        self.layers = [
            self._layer(weights, f"layers.{i}", own, settings.integer("intermediate_size"))
            for i, own in enumerate(config.layers)
        ]
        self._norm = shape.norm(weights, "norm", unit=weights.tap_size("final"))
        self._embed = read_embedding(weights, shape.hidden)
        self.head, self.head_rows = read_head(weights, shape.hidden)

        self._input_scale = settings.number("input_embedding_scale", 1.0)
        # z-lab's drafters for Gemma read its embedding as Gemma's own layers do.
        if "gemma" in str(weights.target.config.get("model_type")) and not (
            settings.get("specdec") or settings.get("speculators_model_type")
        ):
            self._input_scale *= shape.hidden**0.5
        self._multiplier = settings.number("output_multiplier", 1.0)
        self._cap = settings.number("final_logit_softcapping", 0.0)

    def remember(self, taps: Mapping[Any, mx.array], layout: Any, caches: list[Any]) -> None:
        context = self.kernels.rms_norm(self._fc(taps), self._context_norm)
        for layer, own in zip(self.layers, caches, strict=True):
            layer.attention.remember(context, layout, own)

    def fill(
        self, anchors: np.ndarray, slots: np.ndarray, layout: Any, caches: list[Any]
    ) -> mx.array:
        """Every row's final state. `slots` has its place in its block; each 0 takes an anchor."""
        tokens = np.full(len(slots), self.config.mask_token, np.int32)
        tokens[slots == 0] = anchors
        x, places = self._embed(mx.array(tokens)), mx.array(slots, mx.int32)
        if self._input_scale != 1:
            x = x * self._input_scale
        for layer, own in zip(self.layers, caches, strict=True):
            x = self._run(layer, x, places, layout, own)
        return self.kernels.rms_norm(x, self._norm)

    def score(self, states: mx.array) -> mx.array:
        logits = self.head(states)
        if self._multiplier != 1:
            logits = logits * self._multiplier
        return self.kernels.soft_cap(logits, self._cap) if self._cap else logits

    def choose(self, states: mx.array, logits: mx.array, growth: Growth) -> None:
        """Grows a draft through one sequence's slots. All are paid for, so no gate is asked."""
        for slot in range(len(logits)):
            growth.add(self.head, for_tips(logits[slot : slot + 1], growth.tips))

    def _layer(self, weights: Weights, name: str, shape: Shape, mlp_size: int) -> Any:
        return Layer(weights, name, shape, mlp_size, norms_context=False)

    def _run(self, layer: Any, x: mx.array, slots: mx.array, layout: Any, caches: Any) -> mx.array:
        return layer.run(x, layout, caches)


def slots_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """For blocks of these sizes, end to end, each row's place in its own."""
    return np.concatenate([np.arange(size) for size in sizes])


def for_tips(row: mx.array, tips: mx.array) -> mx.array:
    return row if len(tips) == 1 else mx.repeat(row, len(tips), axis=0)
