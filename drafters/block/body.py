"""The layers of a block drafter.

The target's taps give the keys and values of the context. A block is the anchor and some mask
tokens; it attends to the context and to itself, and is dropped after its pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import mlx.core as mx
import numpy as np

from drafters.block.config import BlockConfig
from drafters.published import read_embedding, read_head
from specdec.learned import (
    Batch,
    CachedModel,
    DraftBuilder,
    DraftState,
    Head,
    Layer,
    LayerCache,
    LayerCaches,
    LayerSpec,
    Layout,
    Mlp,
    SelfAttention,
    Tap,
    Weights,
)

BIAS_START = 0.1  # so that a bias starts out small beside the logits


class BlockLayer(Protocol):
    attention: SelfAttention

    def run(
        self, x: mx.array, slots: mx.array, layout: Layout, caches: list[LayerCache]
    ) -> mx.array:
        """`slots` has each row's place in its block."""


class PlainLayer:
    """The usual decoder layer. The context has a norm of its own, so it skips the layer's."""

    def __init__(self, weights: Weights, name: str, spec: LayerSpec, mlp_size: int) -> None:
        self.attention = SelfAttention(weights, name, spec, norm_context=False)
        self._layer = Layer(weights.kernels, self.attention, Mlp(weights, name, spec, mlp_size))

    def run(
        self, x: mx.array, slots: mx.array, layout: Layout, caches: list[LayerCache]
    ) -> mx.array:
        return self._layer.run(x, layout, caches)


class BlockBody(CachedModel):
    layers: list[BlockLayer]

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        settings, spec = config.settings, config.layers[0]
        self.config, self.kernels = config, weights.kernels
        self._fc = weights.tap_projection("fc", spec.hidden, config.taps)
        self._context_norm = spec.norm(weights, "hidden_norm")
        self.layers = [
            self._layer(weights, f"layers.{i}", layer_spec, settings.integer("intermediate_size"))
            for i, layer_spec in enumerate(config.layers)
        ]
        self._norm = spec.norm(weights, "norm", unit=weights.tap_size("final"))
        self._embed = read_embedding(weights, spec.hidden)
        self.head, self.head_rows = read_head(weights, spec.hidden)

        self.input_scale = settings.number("input_embedding_scale", 1.0)
        # z-lab's drafters for Gemma read its embedding as Gemma's own layers do.
        if "gemma" in str(weights.target.config.get("model_type")) and not (
            settings.get("recipe") or settings.get("speculators_model_type")
        ):
            self.input_scale *= spec.hidden**0.5
        self._multiplier = settings.number("output_multiplier", 1.0)
        self._cap = settings.number("final_logit_softcapping", 0.0)

    def remember(self, taps: Mapping[Tap, mx.array], layout: Layout, caches: LayerCaches) -> None:
        context = self.kernels.rms_norm(self._fc(taps), self._context_norm)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.attention.remember(context, layout, cache)

    def fill(
        self, anchors: np.ndarray, slots: np.ndarray, layout: Layout, caches: LayerCaches
    ) -> mx.array:
        """Each row's final state. `slots` has its place in its block, and slot 0 is an anchor."""
        tokens = np.full(len(slots), self.config.mask_token, np.int32)
        tokens[slots == 0] = anchors
        x, places = self._embed(mx.array(tokens)), mx.array(slots, mx.int32)
        if self.input_scale != 1:
            x = x * self.input_scale
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.run(x, places, layout, cache)
        return self.kernels.rms_norm(x, self._norm)

    def scaled(self, logits: mx.array) -> mx.array:
        """The head's logits, after the config's multiplier and soft cap."""
        if self._multiplier != 1:
            logits = logits * self._multiplier
        return self.kernels.soft_cap(logits, self._cap) if self._cap else logits

    def choose(
        self, sequence: DraftState, states: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        """Builds one sequence's draft. Every slot is computed already, so no gate is asked."""
        for slot in range(len(logits)):
            builder.add(sequence.head, for_tips(logits[slot : slot + 1], builder.tips))

    def slot_losses(
        self, batch: Batch, states: mx.array, rows: np.ndarray, depths: np.ndarray
    ) -> mx.array:
        """`rows` are those that the target would have been fed just before each slot's token, and
        `depths` counts the drafted tokens before it."""
        return batch.distil(self.scaled(self.head(states)), rows)

    def _layer(self, weights: Weights, name: str, spec: LayerSpec, mlp_size: int) -> BlockLayer:
        return PlainLayer(weights, name, spec, mlp_size)


class LogitBias:
    """A matrix with a row for each of the head's. `add(x, logits)` adds its product with `x`."""

    def __init__(self, weights: Weights, name: str, body: BlockBody, rank: int) -> None:
        self._kernels, rows = weights.kernels, body.head.rows
        self._matrix = matrix = weights.matrix(name, body.head_rows, rank, start=BIAS_START)
        self.add = self._kernels.projection([matrix if rows is None else matrix.take(rows)])
        self._shared = 0 if rows is None else len(rows)

    def for_head(self, head: Head) -> Callable[[mx.array, mx.array], mx.array]:
        """`add`, for a sequence's head, which may have further columns."""
        if head.rows is None or len(head.rows) == self._shared:
            return self.add
        table = self._matrix.take(head.rows[self._shared :]).dense()

        def add(x: mx.array, logits: mx.array) -> mx.array:
            return logits + mx.concatenate([self.add(x), self._kernels.dot_rows(x, table)], axis=1)

        return add


def by_depth(depths: np.ndarray) -> Iterator[tuple[np.ndarray, mx.array]]:
    """The slots at each depth, and the place of each one's parent among those of the last."""
    before = np.zeros(0, int)
    for depth in range(depths.max() + 1):
        slots = np.flatnonzero(depths == depth)
        yield slots, mx.array(np.searchsorted(before, slots - 1))
        before = slots


def slots_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """For blocks of these sizes, end to end, each row's place in its own."""
    return np.concatenate([np.arange(size) for size in sizes])


def for_tips(row: mx.array, tips: mx.array) -> mx.array:
    return row if len(tips) == 1 else mx.repeat(row, len(tips), axis=0)
