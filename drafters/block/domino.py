"""Domino (arXiv 2605.29707): DFlash's block, with each slot's logits corrected for its path.

A GRU reads the embeddings of the anchor and of the tokens drafted so far, to a state s. Slot j's
logits then gain W2 SiLU(W1 [h_j; s]), where h_j is the slot's final state.
"""

from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from drafters.block.body import BlockBody, LogitBias, by_depth, for_tips
from drafters.block.config import BlockConfig
from drafters.block.dflash import DFlashDrafter
from specdec import LearnedDrafter, Target
from specdec.learned import Batch, DraftBuilder, DraftState, Weights


class Gru:
    """PyTorch's cell, with no biases."""

    def __init__(self, weights: Weights, name: str, size: int, inputs: int, scale: float) -> None:
        """`scale` brings the inputs to about a quarter, and only guides training."""
        from_input = weights.matrix(
            name, 3 * size, inputs, tensor="weight_ih_l0", unit=mx.array(4 * scale)
        )
        from_state = weights.matrix(name, 3 * size, size, tensor="weight_hh_l0")
        self._from_input, self._from_state = (
            weights.kernels.projection([m]) for m in (from_input, from_state)
        )
        self._size = size

    def __call__(self, x: mx.array, state: mx.array | None) -> mx.array:
        state = mx.zeros((len(x), self._size), x.dtype) if state is None else state
        reset_x, keep_x, fresh_x = mx.split(self._from_input(x), 3, axis=1)
        reset_s, keep_s, fresh_s = mx.split(self._from_state(state), 3, axis=1)
        fresh = mx.tanh(fresh_x + mx.sigmoid(reset_x + reset_s) * fresh_s)
        keep = mx.sigmoid(keep_x + keep_s)
        return keep * state + (1 - keep) * fresh


class DominoBody(BlockBody):
    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__(weights, config)
        settings, hidden = config.settings, config.layers[0].hidden
        size, rank = settings.integer("gru_hidden_dim"), settings.integer("emb_dim")
        self._uncorrected = settings.integer("pure_draft_prefix_len", 0, low=0)
        self._gru = Gru(weights, "prefix_gru", size, hidden, self.input_scale)
        unit = mx.concatenate([1 / weights.tap_size("final"), mx.ones(size)])
        down = weights.matrix("embed_proj.0", rank, hidden + size, unit=unit)
        self._down = self.kernels.projection([down])
        self._bias = LogitBias(weights, "embed_proj.2", self, rank)

    def choose(
        self, sequence: DraftState, states: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        memory, add_bias = None, self._bias.for_head(sequence.head)
        for depth in range(len(logits)):
            tips = builder.tips
            state, scores = (for_tips(x[depth : depth + 1], tips) for x in (states, logits))
            memory = self._gru(self._embed(tips), memory)
            if depth >= self._uncorrected:
                scores = add_bias(self._correction(state, memory), scores)
            builder.add(sequence.head, scores)
            memory = builder.carry(memory)

    def slot_losses(
        self, batch: Batch, states: mx.array, rows: np.ndarray, depths: np.ndarray
    ) -> mx.array:
        """The loss moves from the block's own logits to the corrected ones as training goes on, so
        that the correction cannot stand in for a weak block."""
        losses, memory, base_share = [], None, 1 - batch.progress
        for depth, (slots, parents) in enumerate(by_depth(depths)):
            slot_rows, state = rows[slots], states[mx.array(slots)]
            embedded = self._embed(mx.array(batch.tokens[slot_rows]))
            memory = self._gru(embedded, None if memory is None else memory[parents])
            base = logits = self.scaled(self.head(state))
            if depth >= self._uncorrected:
                logits = self._bias.add(self._correction(state, memory), base)
            losses.append(batch.distil(logits, slot_rows))
            if base_share:
                losses[-1] += base_share * (batch.distil(base, slot_rows) - losses[-1])
        return mx.concatenate(losses)

    def _correction(self, state: mx.array, memory: mx.array) -> mx.array:
        return nn.silu(self._down(mx.concatenate([state, memory], axis=1)))


class DominoDrafter(DFlashDrafter):
    """DFlash, with each slot corrected by the block's earlier tokens."""

    kind = "domino"
    architecture = "DominoDraftModel"
    export = LearnedDrafter.export  # speculators has no layout for it
    default_recipe: ClassVar[dict[str, object]] = DFlashDrafter.default_recipe | {
        "block_size": 4,
        "gru_size": 128,
        "rank": 64,
    }

    def new_config(self, target: Target) -> dict[str, Any]:
        config = super().new_config(target)
        config["dflash_config"] |= {
            "projector_type": "domino",
            "gru_hidden_dim": self._recipe.integer("gru_size"),
            "emb_dim": self._recipe.integer("rank"),
            "pure_draft_prefix_len": 1,
            "shift_label": True,
        }
        return config

    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody:
        return DominoBody(weights, config)
