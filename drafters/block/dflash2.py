"""DFlash2: DFlash with convolutions across the block, and a selector that links its tokens."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from drafters import lookup_bias
from drafters.block.body import BlockBody
from drafters.block.config import BlockConfig
from drafters.block.dflash import DFlashDrafter
from drafters.trained import main_directions, shipped
from specdec import DraftContext, Target
from specdec.learned import (
    Batch,
    DraftBuilder,
    DraftState,
    LayerCache,
    LayerSpec,
    Layout,
    Matrix,
    Mlp,
    SelfAttention,
    Stored,
    Weights,
)

LOOKUP = "lookup_bias"
UNARY_SHARE = 0.3  # of the loss. The logits alone need only get the right token among the best.
DELTAS_START = 0.1  # so that a convolution starts out near its base kernel


class Convolved:
    """Wraps a sublayer: its norm, a convolution before and after it, and the residual sum."""

    def __init__(self, weights: Weights, name: str, norm: str, config: BlockConfig) -> None:
        spec, settings = config.layers[0], config.settings
        taps, group = (
            settings.integer("conv_kernel_size", high=256),
            settings.integer("conv_group_size"),
        )
        if spec.hidden % group:
            raise settings.error("has a conv_group_size that does not divide its hidden size")

        self._kernels = weights.kernels
        self._norm = spec.norm(weights, norm)
        base = weights.array(f"{name}.base_kernel", 2, taps, spec.hidden)
        self._before, self._after = base[0], base[1]
        outputs = 2 * taps * spec.hidden // group
        self._deltas = weights.projection(
            f"{name}.kernel_projection", outputs, spec.hidden, start=DELTAS_START
        )

    def __call__(
        self, x: mx.array, slots: mx.array, sublayer: Callable[[mx.array], mx.array]
    ) -> mx.array:
        normed, convolve = self._kernels.rms_norm(x, self._norm), self._kernels.convolve
        before, after = mx.split(self._deltas(normed), 2, axis=1)
        y = sublayer(convolve(normed, self._before, before, slots))
        return x + convolve(y, self._after, after, slots)


class ConvolvedLayer:
    def __init__(
        self, weights: Weights, name: str, spec: LayerSpec, mlp_size: int, config: BlockConfig
    ) -> None:
        self.attention = SelfAttention(weights, name, spec, norm=False)
        self._mlp = Mlp(weights, name, spec, mlp_size, norm=False)
        self._first = Convolved(
            weights, f"{name}.attention_conv", f"{name}.input_layernorm", config
        )
        self._second = Convolved(
            weights, f"{name}.mlp_conv", f"{name}.post_attention_layernorm", config
        )

    def run(
        self, x: mx.array, slots: mx.array, layout: Layout, caches: list[LayerCache]
    ) -> mx.array:
        x = self._first(x, slots, lambda rows: self.attention(rows, layout, caches))
        return self._second(x, slots, self._mlp)


class DFlash2Body(BlockBody):
    """A slot's candidate v gains predecessor[previous token] * projection(state) . successor[v]."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__(weights, config)
        target, name = weights.target, "candidate_selector"
        rank, hidden = config.settings.integer("selector_rank"), config.layers[0].hidden
        self._candidates = config.settings.integer("selector_top_k")

        def table(role: str) -> Callable[[mx.array], mx.array]:
            matrix = weights.table(f"{name}.{role}_codebook", target.vocab_size, rank)
            return weights.kernels.projection([matrix]).lookup

        self._project = weights.projection(f"{name}.hidden_projection", rank, hidden)
        self._predecessors, self._successors = table("predecessor"), table("successor")
        self._vocab_size = target.vocab_size

    def choose(
        self, sequence: DraftState, states: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        """A greedy walk from the anchor, through each slot's best few tokens."""
        head = sequence.head
        columns = self.kernels.top_k(logits, min(self._candidates, logits.shape[1]))
        ids = columns if head.ids is None else head.ids[columns]  # (slots, candidates)
        unary = mx.take_along_axis(logits, columns, axis=1)
        links = (
            self._successors(ids.flatten()).reshape(*ids.shape, -1) * self._project(states)[:, None]
        )
        for slot in range(len(logits)):
            # Not a matrix product, whose rounding would depend on the number of tips.
            gains = (self._predecessors(builder.tips)[:, None] * links[slot]).sum(axis=-1)
            builder.add(head, unary[slot] + gains, ids[slot])

    def linked(self, states: mx.array, logits: mx.array, previous: mx.array) -> mx.array:
        """For training: the selector's score of every token, not only of the best few."""
        ids = mx.arange(self._vocab_size) if self.head.ids is None else self.head.ids
        successors = self.kernels.projection([Matrix(self._successors(ids))])
        return successors(self._predecessors(previous) * self._project(states), logits)

    def slot_losses(
        self, batch: Batch, states: mx.array, rows: np.ndarray, depths: np.ndarray
    ) -> mx.array:
        logits = self.scaled(self.head(states))
        selected_from = self._before_selector(batch, states, logits, rows)
        linked = self.linked(states, selected_from, mx.array(batch.tokens[rows]))
        unary = batch.distil(logits, rows)
        return UNARY_SHARE * unary + (1 - UNARY_SHARE) * batch.distil(linked, rows)

    def _before_selector(
        self, batch: Batch, states: mx.array, logits: mx.array, rows: np.ndarray
    ) -> mx.array:
        return logits

    def _layer(self, weights: Weights, name: str, spec: LayerSpec, mlp_size: int) -> ConvolvedLayer:
        return ConvolvedLayer(weights, name, spec, mlp_size, self.config)


class LookupDFlash2Body(DFlash2Body):
    """Also hears n-gram lookup's guess, before each slot's candidates are chosen."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__(weights, config)
        self._bias = lookup_bias.LookupBias(weights, LOOKUP)

    def new_state(self, context: DraftContext) -> DraftState:
        return lookup_bias.with_index(super().new_state(context))

    def choose(
        self, sequence: DraftState, states: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        """A slot's tips share their candidates, so the guess is that for the first tip."""
        for slot in range(len(logits)):
            state, scores = states[slot : slot + 1], logits[slot : slot + 1]
            scores = self._bias.in_draft(sequence, builder.paths[:1], state, scores)
            super().choose(sequence, state, scores, builder)

    def _before_selector(
        self, batch: Batch, states: mx.array, logits: mx.array, rows: np.ndarray
    ) -> mx.array:
        return self._bias(states, logits, lookup_bias.guesses_in(batch, self.head)[rows])


class DFlash2Drafter(DFlashDrafter):
    """DFlash, with a selector that picks a path through each slot's candidates."""

    kind = "dflash2"
    architecture = "DFlash2DraftModel"
    shipped = shipped("dflash2")
    default_recipe: ClassVar[dict[str, object]] = DFlashDrafter.default_recipe | {
        "selector_rank": 32,
        "lookup": False,
    }

    def new_config(self, target: Target) -> dict[str, Any]:
        config = super().new_config(target)
        config["dflash_config"] |= {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(target.hidden_size, 16),
            "selector_rank": self._recipe.integer("selector_rank"),
            "selector_top_k": 16,
        }
        return config | ({lookup_bias.KEY: True} if self._recipe.flag("lookup") else {})

    def prepare_init(self, stored: Stored, target: Target) -> Stored:
        wanted = self._recipe.flag("lookup")
        return lookup_bias.with_zero_bias(stored, target, LOOKUP) if wanted else stored

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        values, config = super().starting_values(weights), weights.config.within("dflash_config")
        directions = main_directions(weights.target, config.integer("selector_rank"))
        values["candidate_selector.predecessor_codebook"] = directions
        values["candidate_selector.successor_codebook"] = 0.1 * directions
        for i in range(config.integer("num_hidden_layers")):
            # Attention starts as in DFlash. The MLP also reads the slot before, and adds to it.
            values[f"layers.{i}.attention_conv.base_kernel"] = mx.array([[1.0], [0.0]])
            values[f"layers.{i}.mlp_conv.base_kernel"] = mx.array([[1.0], [0.6]])
        return values

    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        settings = self.model.config.settings
        keys = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
        sizes = {key: settings.integer(key) for key in keys}
        # speculators' DFlash2 has no lookup bias, and no draft vocabulary.
        tensors.pop(f"{LOOKUP}.weight", None)
        return super().export(target, tensors) | sizes | {"draft_vocab_size": target.vocab_size}

    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody:
        body = LookupDFlash2Body if weights.config.flag(lookup_bias.KEY) else DFlash2Body
        return body(weights, config)
