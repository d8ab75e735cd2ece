"""DFlash (Chen et al., 2026), in which each slot is drawn on its own, and its training."""

import os
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from drafters.block.body import BlockBody, slots_of
from drafters.block.config import BlockConfig
from drafters.block.drafter import BlockDrafter
from drafters.trained import FINAL_GAIN_START, embedding_size, read_recipe
from specdec import Target
from specdec.learned import Batch, Places, Weights

# The share of heads that start out attending to the last positions: in layer 0, and in later ones.
AIMED_HEADS = 0.8, 0.5
# Their biases have this size in RoPE's fastest pairs, which best tell neighbouring positions apart.
AIMED_PAIRS, AIMED_SIZE = 6, 5.0


class DFlashDrafter(BlockDrafter):
    """Drafts a whole block in one pass, from the target's taps."""

    kind = "dflash"
    architecture = "DFlashDraftModel"
    # Described in docs/training.md. None takes the size from the target.
    default_recipe: ClassVar[dict[str, object]] = {
        **dict.fromkeys(
            ["taps", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
        ),
        "head_dim": 64,
        "layers": 2,
        "block_size": 5,
        "attention_bias": True,
        "window": 256,
        "anchors": 0.7,
        "gamma": 2.0,
    }

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        weights: str = "stored",
        draft_vocab: str | os.PathLike[str] | int | None = None,
        recipe: dict[str, object] | None = None,
        text_vocab: int | None = None,
    ) -> None:
        super().__init__(path, weights, draft_vocab, text_vocab)
        self._recipe = read_recipe(self.default_recipe, recipe)

    def new_config(self, target: Target) -> dict[str, Any]:
        recipe, hidden, depth = self._recipe, target.hidden_size, target.depth
        layers, window = recipe.integer("layers", high=256), recipe.integer("window", low=0)
        dim = recipe.integer("head_dim")
        heads = recipe.integer("num_attention_heads", max(1, 2 * hidden // (3 * dim)))
        taps = sorted({depth // 16, depth * 7 // 10, max(0, depth - 2)})
        return {
            "architectures": [self.architecture],
            "model_type": "qwen3",
            "hidden_size": hidden,
            "vocab_size": target.vocab_size,
            "num_target_layers": depth,
            "num_hidden_layers": layers,
            "intermediate_size": recipe.integer("intermediate_size", hidden),
            "num_attention_heads": heads,
            "num_key_value_heads": recipe.integer("num_key_value_heads", heads),
            "head_dim": dim,
            "attention_bias": recipe.flag("attention_bias"),  # see `starting_values`
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "max_position_embeddings": target.context_length,
            "layer_types": ["sliding_attention" if window else "full_attention"] * layers,
            "use_sliding_window": bool(window),
            "sliding_window": window or None,
            "is_causal": True,
            "dflash_config": {
                "block_size": recipe.integer("block_size", high=256),
                "mask_token_id": min(target.end_tokens, default=0),  # never an anchor
                "target_layer_ids": recipe.items("taps", int, taps),
                "input_embedding_scale": float(f"{0.25 / embedding_size(target):.2g}"),
            },
            "recipe": {"anchors": recipe.number("anchors"), "gamma": recipe.number("gamma")},
        }

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        """The state before the anchor says most about what follows, but a slot can reach it only
        through attention. So most heads start out looking one or two positions back: their query
        and key biases are one vector, which RoPE lines up at that distance."""
        values: dict[str, mx.array | float] = {"norm.weight": FINAL_GAIN_START}
        if not self._recipe.flag("attention_bias"):
            return values
        for i, layer in enumerate(BlockConfig.read(weights, self.kind).layers):
            spec, name = layer.attention, f"layers.{i}.self_attn"
            pairs = np.arange(spec.head_dim // 2)
            aimed = np.arange(spec.kv_heads) < AIMED_HEADS[i > 0] * spec.kv_heads
            size = np.outer(aimed, pairs < AIMED_PAIRS) * AIMED_SIZE
            distance = 1 + (np.arange(spec.kv_heads) % 3 > 0)
            turned = size * np.exp(-1j * np.outer(distance, spec.rope.frequencies))
            for x, heads in [
                ("k", size),
                ("q", turned.repeat(spec.heads // spec.kv_heads, axis=0)),
            ]:
                values[f"{name}.{x}_proj.bias"] = mx.array(
                    np.hstack([heads.real, heads.imag]).ravel()
                )
                values[f"{name}.{x}_norm.weight"] = 1.4
        return values

    def loss(self, model: BlockBody, batch: Batch) -> mx.array:
        """Fills a block at a random share of the anchors. Slot j weighs exp((1 - j) / gamma), since
        it counts only if the earlier ones are right. Instead of scaling a slot's loss by
        its weight, that is its chance of being scored, and in a causal block of being computed."""
        recipe, config = self._recipe, model.config
        caches = [[layer] for layer in model.new_cache().layers]
        taps = {tap: batch.tap(tap) for tap in self.taps}
        model.remember(taps, Places(batch.sequence, batch.position), caches)
        anchors, drafted = batch.sample_drafts(recipe.number("anchors"), recipe.number("gamma"))
        ends = np.minimum(config.first_slot + drafted, config.block_size)
        sizes = ends if config.is_causal else np.full_like(ends, config.block_size)

        anchor, slots = np.repeat(anchors, sizes), slots_of(sizes)
        fork, depths = batch.position[anchor], slots - config.first_slot
        places = Places(batch.sequence[anchor], fork + slots, fork)
        filled = model.fill(batch.tokens[anchors], slots, places, caches)
        scored = np.flatnonzero((depths >= 0) & (slots < np.repeat(ends, sizes)))
        rows = (anchor + depths)[scored]
        return model.slot_losses(batch, filled[mx.array(scored)], rows, depths[scored]).mean()

    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        return super().export(target, tensors) | {"architectures": [self.architecture]}

    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody:
        return BlockBody(weights, config)
