"""Hydra (Ankner et al., 2024): Medusa's heads, each of which also reads the path before it.

A head's input is z = [h; E(anchor); E(d_1); ...], and its first block is R z + SiLU(W z + b).
In `prefix-mlp`, the form that the paper benchmarks, h first goes through one decoder layer.
"""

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
from drafters.trained import LAYER_SIZES, embedding_size, layer_config, settings_of
from specdec import Target
from specdec.learned import (
    Batch,
    DraftState,
    Layer,
    LayerCaches,
    LayerSpec,
    Layout,
    Mlp,
    Places,
    SelfAttention,
    Weights,
)

PREFIX = "prefix_embeding_layer"  # as it is spelt in the published files
SHORTCUT_START = 0.25  # so that the first guesses are nearly uniform


class HydraModel(HeadsModel):
    def __init__(self, weights: Weights, has_prefix: bool = False) -> None:
        config, size = weights.config, weights.tap_size("final")
        config.require(hidden_state_offset=0)
        if not config.flag("grounded_heads"):
            raise config.error("lacks grounded_heads=true", "Only such heads read their path.")
        heads = config.integer("hydra_num_heads", high=MAX_HEADS)
        layers = config.integer("hydra_num_layers", high=MAX_BLOCKS)
        self.kernels, self._embed = weights.kernels, weights.target.embed
        token_size = mx.full(size.shape, config.number("embedding_size", 1.0))

        def blocks_of(k: int) -> list[Block]:
            # The published names count each block's dropout, which only `prefix-mlp` has.
            first, *later = (
                f"hydra_mlp.{k}.{2 * i + 1 if has_prefix else i}" for i in range(layers)
            )
            unit = size[:, None] / mx.concatenate([size, *[token_size] * (k + 1)])
            matrix = weights.matrix(
                f"{first}.res_connection", *unit.shape, bias=True, start=SHORTCUT_START, unit=unit
            )
            shortcut = self.kernels.projection([matrix])
            return [
                residual_block(weights, f"{first}.linear", unit, shortcut=shortcut),
                *(residual_block(weights, f"{n}.linear", size[:, None] / size) for n in later),
            ]

        self.blocks = list(map(blocks_of, range(heads)))
        self.heads = read_heads(weights, "hydra_lm_head", heads, bias=True)

    def with_token(self, x: mx.array, tokens: mx.array) -> mx.array:
        return mx.concatenate([x, self._embed(tokens).astype(x.dtype)], axis=1)


class PrefixHydraModel(HydraModel):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, has_prefix=True)
        is_ours = (
            weights.config.get("recipe") is not None
        )  # a published layer has its target's sizes
        config, name = (
            weights.config if is_ours else settings_of(weights.target),
            f"{PREFIX}.layers.0",
        )
        spec = LayerSpec.read(weights, config)
        spec = spec.with_window(weights.config.integer("prefix_window", 0, low=0))
        mlp = Mlp(weights, name, spec, config.integer("intermediate_size"))
        self._layer = Layer(self.kernels, SelfAttention(weights, name, spec), mlp)
        self._norm = spec.norm(weights, f"{PREFIX}.norm", unit=weights.tap_size("final"))
        self.layers = [self._layer]
        weights.skip(f"{PREFIX}.embed_tokens")
        weights.skip(f"{name}.self_attn.rotary_emb")

    def last_state(self, state: DraftState) -> mx.array:
        def remember(rows: list[mx.array], layout: Layout, caches: LayerCaches) -> None:
            self._layer.attention.remember(rows[0], layout, caches[0])

        hidden = self.take_unseen(state, skip=True)["final"]
        self.prefill([state.cache], [[hidden[:-1]]], remember)
        last = self._run(hidden[-1:], *self.add_rows([state.cache], [1]))
        state.cache.commit()
        return last

    def anchor_states(self, batch: Batch) -> mx.array:
        caches = [self.new_cache().layers]
        states = self._run(batch.tap("final"), Places(batch.sequence, batch.position), caches)
        return states[mx.array(batch.anchors - 1)]

    def _run(self, hidden: mx.array, layout: Layout, caches: LayerCaches) -> mx.array:
        return self.kernels.rms_norm(self._layer.run(hidden, layout, caches[0]), self._norm)


class HydraDrafter(HeadsDrafter):
    """Has a head for each position, which also reads the tokens drafted before it."""

    kind, head_name = "hydra", "hydra_lm_head"
    tensor_files = ("model.safetensors", "hydra_lm_head.safetensors")
    other_names: ClassVar = {r"^(hydra_lm_head\.\d+)\.1\.": r"\1."}
    default_recipe: ClassVar = {
        **dict.fromkeys(LAYER_SIZES),
        "heads": 4,
        "layers": 4,
        "own_heads": False,
        "decay": 0.8,
        "prefix": True,
        "window": 256,
    }

    def build(self, weights: Weights) -> HydraModel:
        form = weights.config.choice("hydra_head_arch", ["mlp", "prefix-mlp"], "mlp")
        return HydraModel(weights) if form == "mlp" else PrefixHydraModel(weights)

    def new_config(self, target: Target) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "hydra_head_arch": "prefix-mlp" if recipe.flag("prefix") else "mlp",
            "hydra_num_heads": recipe.integer("heads", high=MAX_HEADS),
            "hydra_num_layers": recipe.integer("layers", high=MAX_BLOCKS),
            "grounded_heads": True,
            "prefix_window": recipe.integer("window", low=0),
            "embedding_size": float(f"{embedding_size(target):.2g}"),  # which only guides training
            **layer_config(recipe, target),
            **super().new_config(target),
        }
