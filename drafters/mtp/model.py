"""One decoder layer over the target's final state and the next token's embedding."""

from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx

from drafters import lookup_bias
from drafters.mtp.experts import MixtureOfExperts
from specdec import DraftContext
from specdec.learned import (
    Batch,
    DraftBuilder,
    DraftState,
    Layer,
    LayerCaches,
    LayerSpec,
    Layout,
    Mlp,
    Scorer,
    SelfAttention,
    Settings,
    StepModel,
    Tap,
    Weights,
)

LAYER = "mtp.layers.0"
LOOKUP = "mtp.lookup_bias"
GATED_TYPES = ("qwen3_5", "qwen3_next")


class MtpModel(StepModel):
    def __init__(self, weights: Weights, config: Settings, norm_offset: bool | None) -> None:
        if (
            config.integer("mtp_num_hidden_layers", config.integer("num_nextn_predict_layers", 1))
            > 1
        ):
            raise config.error("has several MTP layers", "Only a head of one can be loaded.")
        config.require(is_causal=True, dual_chunk_attention_config=None)
        kind = str(config.get("model_type"))
        gated = kind.startswith(GATED_TYPES)
        spec = LayerSpec.read(weights, config, kind.startswith("qwen3"), 0.25 if gated else 1.0)
        if norm_offset is None:  # one that we trained from scratch has a recipe
            norm_offset = not config.get("recipe") and _stores_gain_less_one(weights, spec)
        window = config.integer("mtp_sliding_window", 0, low=0)
        attention = replace(spec.attention, gated=gated, window=window)
        spec = replace(spec, attention=attention, norm_offset=float(norm_offset))

        self.state_size = size = weights.tap_size("final")
        self.kernels, self._embed, self.head = weights.kernels, weights.target.embed, weights.head()
        self._read_final = weights.read_final
        self._token_norm = spec.norm(weights, "mtp.pre_fc_norm_embedding")
        evenly = mx.sqrt(mx.square(size).mean()) / size
        self._state_norm = spec.norm(weights, "mtp.pre_fc_norm_hidden", unit=evenly)
        self._fc = weights.projection("mtp.fc", spec.hidden, 2 * spec.hidden)
        self._layer = Layer(
            self.kernels,
            SelfAttention(weights, LAYER, spec),
            MixtureOfExperts(weights, LAYER, spec, config)
            if config.integer("num_experts", 0, low=0)
            else Mlp(weights, LAYER, spec, config.integer("intermediate_size")),
        )
        self.layers = [self._layer]
        self._norm = spec.norm(weights, "mtp.norm", unit=size)

    def read(self, taps: Mapping[Tap, mx.array]) -> mx.array:
        return self._read_final(taps["final"])

    def remember(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> None:
        self._layer.attention.remember(self._merge(tokens, states), layout, caches[0])

    def step(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> tuple[mx.array, mx.array]:
        x = self._layer.run(self._merge(tokens, states), layout, caches[0])
        x = self.kernels.rms_norm(x, self._norm)
        return x, x

    def _merge(self, tokens: mx.array, states: mx.array) -> mx.array:
        norm = self.kernels.rms_norm
        halves = [norm(self._embed(tokens), self._token_norm), norm(states, self._state_norm)]
        return self._fc(mx.concatenate(halves, axis=1))


class LookupMtpModel(MtpModel):
    """An MTP head that also hears n-gram lookup's guess."""

    def __init__(self, weights: Weights, config: Settings, norm_offset: bool | None) -> None:
        super().__init__(weights, config, norm_offset)
        self._bias = lookup_bias.LookupBias(weights, LOOKUP)

    def new_state(self, context: DraftContext) -> DraftState:
        return lookup_bias.with_index(super().new_state(context))

    def choose(
        self, state: DraftState, scored: mx.array, logits: mx.array, builder: DraftBuilder
    ) -> None:
        builder.add(state.head, self._bias.in_draft(state, builder.paths, scored, logits))

    def scorer(self, batch: Batch) -> Scorer:
        guesses = lookup_bias.guesses_in(batch, self.head)
        return lambda scored, rows: self._bias(scored, self.head(scored), guesses[rows])


def _stores_gain_less_one(weights: Weights, spec: LayerSpec) -> bool:
    """Qwen's own files do, and most MLX conversions do not. The thresholds are MTPLX's."""

    def means(names: list[str], size: int) -> list[float]:
        return [float(weights.array(f"{name}.weight", size).mean()) for name in names]

    outer = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]
    outer += [f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"]
    if not spec.head_norms:  # a Llama layer never does
        return False
    heads = means([f"{LAYER}.self_attn.{x}_norm" for x in "qk"], spec.attention.head_dim)
    return max(heads) < 1.25 and min(means(outer, spec.hidden)) < 0.5
