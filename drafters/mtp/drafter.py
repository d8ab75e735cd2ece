"""Loads and trains MTP heads."""

import os
from typing import Any

import mlx.core as mx

from drafters import lookup_bias
from drafters.mtp.model import GATED_TYPES, LOOKUP, LookupMtpModel, MtpModel
from drafters.trained import (
    FINAL_GAIN_START,
    STEP_RECIPE,
    layer_config,
    read_recipe,
    settings_of,
    shipped,
)
from specdec import SpecdecError, Target
from specdec.learned import StepDrafter, Stored, Weights

RECIPE = STEP_RECIPE | {"lookup": False}


class MtpDrafter(StepDrafter[MtpModel]):
    """With no `path`: the head that ships for the target, or else the target's own.

    `norm_offset` says whether the file holds each norm's gain less 1. By default it is detected.
    """

    taps = ("final",)
    tensor_files = (
        "mtp.safetensors",
        "mtp/weights.safetensors",
        "model-mtp.safetensors",
        "model-mtp-head.safetensors",
    )
    tensor_prefix = "mtp."
    shipped = shipped("mtp")

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        weights: str = "stored",
        draft_vocab: str | os.PathLike[str] | int | None = None,
        norm_offset: bool | None = None,
        recipe: dict[str, object] | None = None,
        text_vocab: int | None = None,
    ) -> None:
        super().__init__(path, weights, draft_vocab, text_vocab)
        if not isinstance(norm_offset, bool | None):
            raise SpecdecError("drafter.norm_offset must be true, false or null.")
        self._norm_offset = norm_offset
        self.recipe = read_recipe(RECIPE, recipe)
        self.unroll = self.recipe.integer("depth", high=255)
        self.regression = self.recipe.number("regression")

    @property
    def name(self) -> str:
        return "mtp"

    def build(self, weights: Weights) -> MtpModel:
        config = weights.config.within("text_config")
        if config.get("hidden_size") is None:  # a sidecar with no config beside it
            config = settings_of(weights.target)
        model = LookupMtpModel if weights.config.flag(lookup_bias.KEY) else MtpModel
        return model(weights, config, self._norm_offset)

    def new_config(self, target: Target) -> dict[str, Any]:
        if self._norm_offset:
            raise SpecdecError("Training saves each norm's gain itself. Leave norm_offset out.")
        gated = str(settings_of(target).get("model_type")).startswith(GATED_TYPES)
        return {
            "model_type": "qwen3_5_text" if gated else "llama",
            "mtp_num_hidden_layers": 1,
            "mtp_sliding_window": self.recipe.integer("window", low=0),
            **layer_config(self.recipe, target),
            **super().new_config(target),
            **({lookup_bias.KEY: True} if self.recipe.flag("lookup") else {}),
        }

    def prepare_init(self, stored: Stored, target: Target) -> Stored:
        wanted = self.recipe.flag("lookup")
        return lookup_bias.with_zero_bias(stored, target, LOOKUP) if wanted else stored

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        return {"mtp.norm.weight": FINAL_GAIN_START}
