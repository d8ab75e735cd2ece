"""Medusa (Cai et al., 2024). Head k's logits are U (h + SiLU(W h + b)), whatever the others say.

The tensors have vLLM's names. Those of the original code are read too.
"""

from itertools import count, takewhile
from typing import Any, ClassVar

import mlx.core as mx

from drafters.heads.drafter import (
    MAX_BLOCKS,
    MAX_HEADS,
    Block,
    HeadsDrafter,
    HeadsModel,
    read_heads,
    residual_block,
)
from drafters.published import check_kind
from specdec import Target
from specdec.learned import Weights


class MedusaModel(HeadsModel):
    def __init__(self, weights: Weights) -> None:
        config, size = weights.config, weights.tap_size("final")
        check_kind(config, "medusa")
        for prefix in ("model.", "lm_head."):  # the heads may lie among a whole model's tensors
            weights.skip(prefix)
        # The original's configs understate their heads, so the tensors are counted.
        heads = _count(weights, "blocks.{}.layers.0.weight") or config.integer(
            "num_heads", 1, high=MAX_HEADS
        )
        layers = _count(weights, "blocks.0.layers.{}.weight") or config.integer(
            "num_hidden_layers", 1, high=MAX_BLOCKS
        )
        bias = weights.has("blocks.0.layers.0.bias") or config.flag("medusa_fc_bias")
        unit = size[:, None] / size
        self.blocks = [
            [residual_block(weights, f"blocks.{k}.layers.{i}", unit, bias) for i in range(layers)]
            for k in range(heads)
        ]
        self.kernels, self.heads = weights.kernels, read_heads(weights, "lm_heads", heads)
        if config.flag("head_transform"):
            for k, blocks in enumerate(self.blocks):
                blocks.append(_transform(weights, f"blocks.{k}.transform", unit))

    def with_token(self, x: mx.array, tokens: mx.array) -> mx.array:
        return x


def _transform(weights: Weights, name: str, unit: mx.array) -> Block:
    """x + D x. It makes U the target's head times I + D, with far less to train and to store."""
    linear = weights.kernels.projection([weights.matrix(name, *unit.shape, start=0.0, unit=unit)])
    return lambda x: linear(x, x)


def _count(weights: Weights, name: str) -> int:
    return sum(takewhile(bool, (weights.has(name.format(i)) for i in count())))


class MedusaDrafter(HeadsDrafter):
    """Has a head for each position, which reads only the target's last state."""

    kind, head_name = "medusa", "lm_heads"
    tensor_files = ("model.safetensors", "medusa_lm_head.safetensors")
    other_names: ClassVar = {
        r"^medusa_heads?\.": "",
        r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.layers.\2.",
        r"^(\d+)\.\d+\.weight$": r"lm_heads.\1.weight",
    }
    default_recipe: ClassVar = {"heads": 4, "layers": 1, "own_heads": False, "decay": 0.8}

    def build(self, weights: Weights) -> MedusaModel:
        return MedusaModel(weights)

    def new_config(self, target: Target) -> dict[str, Any]:
        return {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "num_heads": self.recipe.integer("heads", high=MAX_HEADS),
            "num_hidden_layers": self.recipe.integer("layers", high=MAX_BLOCKS),
            "medusa_fc_bias": True,
            "head_transform": not self.recipe.flag("own_heads"),
            **super().new_config(target),
        }
