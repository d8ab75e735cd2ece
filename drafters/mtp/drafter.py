"""Loads and trains MTP heads."""

import os
from typing import Any

import mlx.core as mx
import numpy as np

from drafters.mtp.model import GATED_TYPES, MtpModel
from drafters.stepwise import StepDrafter
from drafters.trained import FINAL_GAIN_START, read_recipe, shipped
from specdec import SpecdecError, Target
from specdec.learned import Batch, Places, Settings, Weights

# Described in docs/training.md. None takes the size from the target.
RECIPE: dict[str, object] = {
    **dict.fromkeys(
        ["intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    ),
    "window": 256,
    "depth": 4,
    "regression": 0.5,
}


class MtpDrafter(StepDrafter[MtpModel]):
    """With no `path`: the head that ships for the target, or else the target's own.

    `norm_offset` says whether the file holds each norm's gain less 1. By default it is detected.
    """

    taps = ("final",)
    tensor_files = (
        *("mtp.safetensors", "mtp/weights.safetensors"),
        *("model-mtp.safetensors", "model-mtp-head.safetensors"),
    )
    tensor_prefix = "mtp."
    shipped = shipped("mtp")

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        weights: str = "stored",
        draft_vocab: str | os.PathLike[str] | None = None,
        norm_offset: bool | None = None,
        recipe: dict[str, object] | None = None,
    ) -> None:
        super().__init__(path, weights, draft_vocab)
        if not isinstance(norm_offset, bool | None):
            raise SpecdecError("drafter.norm_offset must be true, false or null.")
        self._norm_offset, self._recipe = norm_offset, read_recipe(RECIPE, recipe)

    @property
    def name(self) -> str:
        return "mtp"

    def build(self, weights: Weights) -> MtpModel:
        config = weights.config.within("text_config")
        if config.get("hidden_size") is None:  # a sidecar with no config beside it
            config = _settings_of(weights.target)
        return MtpModel(weights, config, self._norm_offset)

    def new_config(self, target: Target) -> dict[str, Any]:
        if self._norm_offset:
            raise SpecdecError("Training saves each norm's gain itself. Leave norm_offset out.")
        recipe, theirs, hidden = self._recipe, _settings_of(target), target.hidden_size
        gated = str(theirs.get("model_type")).startswith(GATED_TYPES)
        heads = theirs.get("num_attention_heads", max(1, hidden // 64))
        sizes = {
            "intermediate_size": min(theirs.get("intermediate_size", 2 * hidden), 4 * hidden),
            "num_attention_heads": heads,
            "num_key_value_heads": theirs.get("num_key_value_heads", heads),
            "head_dim": theirs.get("head_dim", hidden // heads),
        }
        return {
            "model_type": "qwen3_5_text" if gated else "llama",
            "mtp_num_hidden_layers": 1,
            "mtp_sliding_window": recipe.integer("window", low=0),
            "hidden_size": hidden,
            "vocab_size": target.vocab_size,
            **{key: recipe.integer(key, size) for key, size in sizes.items()},
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "recipe": {
                "depth": recipe.integer("depth", high=255),
                "regression": recipe.number("regression"),
            },
        }

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        return {"mtp.norm.weight": FINAL_GAIN_START}

    def loss(self, model: MtpModel, batch: Batch) -> mx.array:
        """Unrolls a draft from every anchor on the head's own states. As in decoding, a draft only
        matters as far as it is right, so it stops at its first miss."""
        caches = [[layer] for layer in model.new_cache().layers]

        def places(rows: np.ndarray, fork: np.ndarray | None = None) -> Places:
            return Places(batch.sequence[rows], batch.position[rows] - 1, fork)

        rows = np.setdiff1d(np.flatnonzero((batch.position > 0) & (batch.room > 0)), batch.anchors)
        if len(rows):
            model.remember(
                mx.array(batch.tokens[rows]), batch.tap("final", rows - 1), places(rows), caches
            )
        rows, fork, losses = batch.anchors, None, []
        carried = batch.tap("final", rows - 1)
        for _ in range(self._recipe.integer("depth")):
            tokens = mx.array(batch.tokens[rows])
            scored, carried = model.step(tokens, carried, places(rows, fork), caches)
            logits = model.head(scored)
            losses.append(batch.distil(logits, rows))
            if share := self._recipe.number("regression"):
                error = (scored - batch.tap("final", rows)) * (1 / model.state_size)
                losses[-1] += share * mx.square(error).mean(axis=1)
            going = np.flatnonzero(batch.hits(logits, rows) & (batch.room[rows] > 1))
            if not len(going):
                break
            fork = (batch.position[rows] if fork is None else fork)[going]
            rows, carried = rows[going] + 1, carried[mx.array(going)]
        return mx.concatenate(losses).mean()


def _settings_of(target: Target) -> Settings:
    return Settings(f"The config of {target.name}", target.config).within("text_config")
