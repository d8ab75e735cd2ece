"""EAGLE-3 (Li et al., 2025), in the original, speculators and DeepSpec layouts."""

from collections.abc import Mapping

import mlx.core as mx

from drafters.published import check_kind, read_embedding, read_head, read_windows
from drafters.stepwise import StepDrafter, StepModel
from specdec.learned import (
    Layer,
    LayerCaches,
    LayerSpec,
    Layout,
    Mlp,
    SelfAttention,
    Settings,
    Tap,
    Weights,
)


class FirstLayer:
    """Attends over the token's embedding and the state, side by side."""

    def __init__(self, weights: Weights, name: str, spec: LayerSpec, config: Settings) -> None:
        self._kernels, self._norms_residual = weights.kernels, config.flag("norm_before_residual")
        self._token_norm = spec.norm(weights, f"{name}.input_layernorm")
        self._state_norm = spec.norm(weights, f"{name}.hidden_norm")
        self.attention = SelfAttention(weights, name, spec, norm=False, inputs=2 * spec.hidden)
        self.mlp = Mlp(weights, name, spec, config.integer("intermediate_size"))

    def inputs(self, embedded: mx.array, states: mx.array) -> tuple[mx.array, mx.array]:
        """For its attention, and for the residual stream."""
        normed = self._kernels.rms_norm(states, self._state_norm)
        both = mx.concatenate([self._kernels.rms_norm(embedded, self._token_norm), normed], axis=1)
        return both, normed if self._norms_residual else states


class Eagle3Model(StepModel):
    def __init__(self, weights: Weights) -> None:
        config = weights.config.within("transformer_layer_config", "eagle_config")
        check_kind(config, "eagle3")
        original = weights.has("midlayer.hidden_norm.weight")
        name = "midlayer" if original else "layers.0"
        spec = LayerSpec.read(weights, config, weights.has(f"{name}.self_attn.q_norm.weight"))
        self.kernels, self.taps = weights.kernels, _read_taps(config, weights.target.depth)

        count, size = len(self.taps), weights.target.hidden_size
        normed_taps = range(count) if config.flag("fc_norm") else ()
        self._tap_norms = [spec.norm(weights, f"fc_norm.{i}", size) for i in normed_taps]
        whole = config.flag("norm_before_fc")
        norm = spec.norm(weights, "input_norm", count * size) if whole else None
        self._fc = self.kernels.projection([weights.matrix("fc", spec.hidden, count * size)], norm)

        first, *later = read_windows(config)
        self._first = FirstLayer(weights, name, spec.with_window(first), config)
        self._later = [
            _later_layer(weights, f"layers.{i}", spec.with_window(window), config)
            for i, window in enumerate(later, start=1)
        ]
        self.layers = [self._first, *self._later]
        self._norm, self._norms_output = spec.norm(weights, "norm"), config.flag("norm_output")
        self._embed = read_embedding(weights, spec.hidden)
        self.head, _ = read_head(weights, spec.hidden)

    def read(self, taps: Mapping[Tap, mx.array]) -> mx.array:
        parts = [taps[tap] for tap in self.taps]
        if self._tap_norms:
            parts = list(map(self.kernels.rms_norm, parts, self._tap_norms))
        return self._fc(mx.concatenate(parts, axis=1))

    def remember(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> None:
        if self._later:  # their keys depend on all that comes before
            self.step(tokens, states, layout, caches)
        else:
            both, _ = self._first.inputs(self._embed(tokens), states)
            self._first.attention.remember(both, layout, caches[0])

    def step(
        self, tokens: mx.array, states: mx.array, layout: Layout, caches: LayerCaches
    ) -> tuple[mx.array, mx.array]:
        both, x = self._first.inputs(self._embed(tokens), states)
        x = self._first.attention(both, layout, caches[0], x)
        x = self._first.mlp(x, x)
        for layer, own in zip(self._later, caches[1:], strict=True):
            x = layer.run(x, layout, own)
        normed = self.kernels.rms_norm(x, self._norm)
        return normed, normed if self._norms_output else x


def _later_layer(
    weights: Weights, name: str, spec: LayerSpec, config: Settings
) -> Layer[SelfAttention]:
    attention, size = SelfAttention(weights, name, spec), config.integer("intermediate_size")
    return Layer(weights.kernels, attention, Mlp(weights, name, spec, size))


def _read_taps(config: Settings, depth: int) -> list[int]:
    """speculators, like the original, numbers a state by the layer that it enters."""
    original = [2, depth // 2, depth - 3]
    if config.get("speculators_model_type"):
        return [i - 1 for i in config.items("eagle_aux_hidden_state_layer_ids", int, original)]
    listed = config.items("eagle_aux_hidden_state_layer_ids", int, [i - 1 for i in original])
    return config.items("target_layer_ids", int, listed)


class Eagle3Drafter(StepDrafter[Eagle3Model]):
    @property
    def name(self) -> str:
        return "eagle3"

    def build(self, weights: Weights) -> Eagle3Model:
        model = Eagle3Model(weights)
        self.taps = tuple(dict.fromkeys(model.taps))
        return model
