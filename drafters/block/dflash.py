"""DFlash (Chen et al., 2026), in which each slot is drawn on its own, and its training."""

import os
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from drafters.block.body import BlockBody
from drafters.block.config import BlockConfig
from drafters.block.drafter import BlockDrafter
from drafters.layers import new_cache
from drafters.published import read_recipe
from specdec import Target
from specdec.learned import Batch, Places, Weights


class DFlashDrafter(BlockDrafter):
    kind = "dflash"
    architecture = "DFlashDraftModel"
    # Described in docs/training.md. None takes the size from the target.
    default_recipe: ClassVar[dict[str, object]] = {
        **dict.fromkeys(["taps", "intermediate_size", "num_attention_heads", "num_key_value_heads"]),
        "head_dim": 64,
        "layers": 2,
        "block_size": 5,
        "window": 256,
        "anchors": 0.5,
        "gamma": 3.0,
    }

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        weights: str = "stored",
        draft_vocab: str | os.PathLike[str] | None = None,
        recipe: dict[str, object] | None = None,
    ) -> None:
        super().__init__(path, weights, draft_vocab)
        self._recipe = read_recipe(self.default_recipe, recipe)

    def new_config(self, target: Target) -> dict[str, Any]:
        recipe, hidden, depth = self._recipe, target.hidden_size, target.depth
        layers, window = recipe.integer("layers", high=256), recipe.integer("window", low=0)
        dim = recipe.integer("head_dim")
        heads = recipe.integer("num_attention_heads", max(1, 2 * hidden // (3 * dim)))
        taps = sorted({depth // 16, depth * 7 // 10, max(0, depth - 2)})
        sample = target.embed(mx.arange(0, target.vocab_size, max(1, target.vocab_size // 256)))
        size = float(mx.sqrt(mx.square(sample.astype(mx.float32)).mean()))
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
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "max_position_embeddings": target.context_length,
            "layer_types": ["sliding_attention" if window else "full_attention"] * layers,
            "use_sliding_window": bool(window),
            "sliding_window": window or None,
            "is_causal": False,
            "dflash_config": {
                "block_size": recipe.integer("block_size"),
                "mask_token_id": min(target.end_tokens, default=0),  # never an anchor
                "target_layer_ids": recipe.items("taps", int, taps),
                "input_embedding_scale": float(f"{1 / size:.2g}"),
            },
            "recipe": {"anchors": recipe.number("anchors"), "gamma": recipe.number("gamma")},
        }

    def loss(self, model: BlockBody, batch: Batch) -> mx.array:
        """Fills a block at a random share of the anchors. Later slots weigh less, since they count
        only when the earlier ones are right."""
        size, caches = model.config.block_size, [[layer] for layer in new_cache(model).layers]
        taps = {tap: batch.tap(tap) for tap in self.taps}
        model.remember(taps, Places(batch.sequence, batch.position), caches)
        count = np.clip(round(self._recipe.number("anchors") * len(batch.anchors)), 1, len(batch.anchors))
        anchors = np.sort(batch.random.choice(batch.anchors, count, replace=False))

        anchor, slot = np.repeat(anchors, size), np.tile(np.arange(size), count)
        fork = batch.position[anchor]
        places = Places(batch.sequence[anchor], fork + slot, fork)
        filled = model.fill(batch.tokens[anchors], places, caches)

        scored = np.flatnonzero((slot > 0) & (slot <= batch.room[anchor]))
        losses = self._slot_losses(model, batch, filled[mx.array(scored)], (anchor + slot - 1)[scored])
        weights = np.exp((1 - slot[scored]) / max(self._recipe.number("gamma"), 1e-3))
        return (losses * mx.array(weights / weights.sum(), mx.float32)).sum()

    def _slot_losses(self, model: Any, batch: Batch, states: mx.array, rows: np.ndarray) -> mx.array:
        """`rows` are those that the target would have been fed just before each slot's token."""
        return batch.distil(model.score(states), rows)

    def _body(self, weights: Weights, config: BlockConfig) -> BlockBody:
        return BlockBody(weights, config)
