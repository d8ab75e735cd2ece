"""EAGLE-3 (Li et al., 2025), in the original, speculators and DeepSpec layouts."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from drafters.layers import Layer, Mlp, SelfAttention, Shape, read_windows
from drafters.published import check_kind, read_embedding, read_head
from drafters.stepwise import StepDrafter
from specdec.learned import Settings, Weights


class FirstLayer:
    """Attends over the token's embedding and the state, side by side."""

    def __init__(self, weights: Weights, name: str, shape: Shape, config: Settings) -> None:
        self._kernels, self._norms_residual = weights.kernels, config.flag("norm_before_residual")
        self._token_norm = shape.norm(weights, f"{name}.input_layernorm")
        self._state_norm = shape.norm(weights, f"{name}.hidden_norm")
        self.attention = SelfAttention(weights, name, shape, inputs=2 * shape.hidden)
        norm = shape.norm(weights, f"{name}.post_attention_layernorm")
        size = config.integer("intermediate_size")
        self.mlp = Mlp(weights, f"{name}.mlp", shape.hidden, size, norm)

    def inputs(self, embedded: mx.array, states: mx.array) -> tuple[mx.array, mx.array]:
        """For its attention, and for the residual stream."""
        normed = self._kernels.rms_norm(states, self._state_norm)
        both = mx.concatenate([self._kernels.rms_norm(embedded, self._token_norm), normed], axis=1)
        return both, normed if self._norms_residual else states


class Eagle3Model:
    def __init__(self, weights: Weights) -> None:
        config = weights.config.within("transformer_layer_config", "eagle_config")
        check_kind(config, "eagle3")
        original = weights.has("midlayer.hidden_norm.weight")
        name = "midlayer" if original else "layers.0"
        shape = Shape.read(weights, config, weights.has(f"{name}.self_attn.q_norm.weight"))
        self.kernels, self.taps = weights.kernels, _read_taps(config, weights.target.depth)

        count, size = len(self.taps), weights.target.hidden_size
        self._tap_norms = [
            shape.norm(weights, f"fc_norm.{i}", size) for i in range(count * config.flag("fc_norm"))
        ]
        whole = config.flag("norm_before_fc")
        norm = shape.norm(weights, "input_norm", count * size) if whole else None
        self._fc = self.kernels.projection([weights.matrix("fc", shape.hidden, count * size)], norm)

        first, *later = read_windows(config)
        self._first = FirstLayer(weights, name, shape.seeing(first), config)
        self._later = [
            Layer(weights, f"layers.{i}", shape.seeing(window), config.integer("intermediate_size"))
            for i, window in enumerate(later, start=1)
        ]
        self.layers = [self._first, *self._later]
        self._norm, self._norms_output = shape.norm(weights, "norm"), config.flag("norm_output")
        self._embed = read_embedding(weights, shape.hidden)
        self.head, _ = read_head(weights, shape.hidden)

    def read(self, taps: Mapping[Any, mx.array]) -> mx.array:
        parts = [taps[tap] for tap in self.taps]
        if self._tap_norms:
            parts = list(map(self.kernels.rms_norm, parts, self._tap_norms))
        return self._fc(mx.concatenate(parts, axis=1))

    def remember(self, tokens: mx.array, states: mx.array, layout: Any, caches: list[Any]) -> None:
        if self._later:  # their keys depend on all that comes before
            self.step(tokens, states, layout, caches)
        else:
            both, _ = self._first.inputs(self._embed(tokens), states)
            self._first.attention.remember(both, layout, caches[0])

    def step(
        self, tokens: mx.array, states: mx.array, layout: Any, caches: list[Any]
    ) -> tuple[mx.array, mx.array]:
        both, x = self._first.inputs(self._embed(tokens), states)
        x = self._first.attention(both, layout, caches[0], x)
        x = self._first.mlp(x, x)
        for layer, own in zip(self._later, caches[1:], strict=True):
            x = layer.run(x, layout, own)
        normed = self.kernels.rms_norm(x, self._norm)
        return normed, normed if self._norms_output else x


def _read_taps(config: Settings, depth: int) -> list[int]:
    """speculators, like the original, numbers a state by the layer that it enters."""
    original = [2, depth // 2, depth - 3]
    if config.get("speculators_model_type"):
        return [i - 1 for i in config.items("eagle_aux_hidden_state_layer_ids", int, original)]
    listed = config.items("eagle_aux_hidden_state_layer_ids", int, [i - 1 for i in original])
    return config.items("target_layer_ids", int, listed)


class Eagle3Drafter(StepDrafter):
    @property
    def name(self) -> str:
        return "eagle3"

    def build(self, weights: Weights) -> Eagle3Model:
        model = Eagle3Model(weights)
        self.taps = tuple(dict.fromkeys(model.taps))
        return model
