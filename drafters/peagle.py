"""P-EAGLE (arXiv 2602.01469): EAGLE-3 with more layers, which drafts every token in one pass.

The anchor's row is as in EAGLE-3. Each further slot has the mask token for its token, and a learned
`mask_hidden` for the target's taps. Attention is causal, so a slot ignores the later ones.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from drafters.block.body import for_tips
from drafters.eagle3 import Eagle3Drafter, Eagle3Model
from drafters.published import cannot_export
from drafters.trained import LAYER_SIZES
from specdec import Target
from specdec.learned import Batch, DraftBuilder, DraftState, Places, Tap, Weights, split_rows

# Training keeps the share max(KEPT ** d, LEAST_KEPT) of the slots at depth d.
KEPT, LEAST_KEPT = 0.7, 0.2


class PEagleModel(Eagle3Model):
    def __init__(self, weights: Weights) -> None:
        # vLLM's own checkpoints call themselves EAGLE-3, and name the mask token otherwise.
        super().__init__(weights, "peagle", "eagle3")
        config, target = self.config, weights.target
        if len(set(self.taps)) < len(self.taps):
            raise config.error("lists a tap twice", "It cannot be loaded yet.")
        hidden = weights.array("mask_hidden", 1, 1, len(self.taps) * target.hidden_size)[0]
        taps: dict[Tap, mx.array] = dict(
            zip(self.taps, mx.split(hidden, len(self.taps), axis=1), strict=True)
        )
        self._mask_state = self.read(taps)
        key = next(filter(config.get, ["pard_token", "ptd_token_id"]), "mask_token_id")
        self.mask_token = config.integer(key, low=0, high=target.vocab_size - 1)

    def masks(self, count: int) -> tuple[mx.array, mx.array]:
        """The tokens and the states of so many slots."""
        states = mx.broadcast_to(self._mask_state, (count, self._mask_state.shape[1]))
        return mx.full((count,), self.mask_token, mx.int32), states


class PEagleDrafter(Eagle3Drafter):
    """EAGLE-3 that drafts all its tokens in one pass."""

    model: PEagleModel
    default_recipe: ClassVar[dict[str, object]] = {
        **dict.fromkeys([*LAYER_SIZES, "taps"]),
        "layers": 2,
        "window": 256,
        "depth": 6,
        "regression": 0.0,
    }

    @property
    def name(self) -> str:
        return "peagle"

    def build(self, weights: Weights) -> PEagleModel:
        model = PEagleModel(weights)
        self.taps = tuple(model.taps)
        return model

    def build_drafts(self, states: Sequence[DraftState], builders: Sequence[DraftBuilder]) -> None:
        model, caches = self.model, [state.cache for state in states]
        feeds = list(
            map(self.catch_up, states)
        )  # a few true rows each, of which the anchor's is last
        slots = [builder.limit for builder in builders]
        parts = [
            x for feed, n in zip(feeds, slots, strict=True) for x in (feed, model.masks(n - 1))
        ]
        tokens, hidden = (mx.concatenate(list(arrays)) for arrays in zip(*parts, strict=True))
        counts = [len(feed[0]) + n - 1 for feed, n in zip(feeds, slots, strict=True)]
        scored, _ = model.step(tokens, hidden, *model.add_rows(caches, counts))
        for cache, (true_tokens, _) in zip(caches, feeds, strict=True):
            cache.commit(len(true_tokens))

        drafted = [x[-n:] for x, n in zip(split_rows(scored, counts), slots, strict=True)]
        shared = split_rows(model.head(mx.concatenate(drafted)), slots)
        for state, builder, logits, x in zip(states, builders, shared, drafted, strict=True):
            for row in mx.split(state.head.extend(logits, x), len(x)):
                builder.add(state.head, for_tips(row, builder.tips))

    def loss(self, model: Any, batch: Batch) -> mx.array:
        """The text's rows go in one pass, and the masked slots of all its anchors in another."""
        caches = [[layer] for layer in model.new_cache().layers]
        text = np.flatnonzero((batch.position > 0) & (batch.room > 0))
        states = model.read({tap: batch.tap(tap, text - 1) for tap in self.taps})
        places = Places(batch.sequence[text], batch.position[text] - 1)
        scored, _ = model.step(mx.array(batch.tokens[text]), states, places, caches)
        rows, scored = batch.anchors, scored[mx.array(np.searchsorted(text, batch.anchors))]

        depths = np.arange(1, self.unroll)
        is_kept = batch.draw_for_anchors()[:, None] < np.maximum(KEPT**depths, LEAST_KEPT)
        which, depth = np.nonzero(is_kept & (depths < batch.room[rows, None]))
        if len(which):
            anchors, depth = rows[which], depths[depth]
            fork = batch.position[anchors]
            places = Places(batch.sequence[anchors], fork - 1 + depth, fork)
            masked, _ = model.step(*model.masks(len(anchors)), places, caches)
            rows, scored = np.concatenate([rows, anchors + depth]), mx.concatenate([scored, masked])
        return self.row_losses(model, batch, scored, model.head(scored), rows).mean()

    def new_config(self, target: Target) -> dict[str, Any]:
        config, layers = super().new_config(target), self.recipe.integer("layers", high=256)
        return config | {
            "architectures": ["PEagleDraftModel"],
            "num_hidden_layers": layers,
            "layer_types": config["layer_types"] * layers,
            "mask_token_id": min(target.end_tokens, default=0),  # never an anchor
        }

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        """`mask_hidden` starts as noise of the taps' size. The norms would magnify zeros."""
        sizes = mx.concatenate([weights.tap_size(tap) for tap in self.taps])
        noise = mx.random.normal(sizes.shape, key=mx.random.key(0))
        return super().starting_values(weights) | {"mask_hidden": sizes * noise}

    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        if "fc_norm.0.weight" in tensors:  # vLLM does not pass that setting on for P-EAGLE
            raise cannot_export(self.model.config, "fc_norm")
        return super().export(target, tensors) | {
            "speculators_model_type": "peagle",
            "architectures": ["PEagleSpeculator"],
            "mask_token_id": self.model.mask_token,
            "speculative_tokens": self.model.config.within("recipe").integer("depth", self.unroll),
        }
