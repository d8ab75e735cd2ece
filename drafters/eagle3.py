"""EAGLE-3 (Li et al., 2025), in the original, speculators and DeepSpec layouts."""

import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import mlx.core as mx

from drafters.published import (
    cannot_export,
    check_kind,
    exported_layers,
    read_embedding,
    read_head,
    read_windows,
)
from drafters.trained import FINAL_GAIN_START, STEP_RECIPE, layer_config, read_recipe
from specdec import Target
from specdec.learned import (
    Layer,
    LayerCaches,
    LayerSpec,
    Layout,
    Mlp,
    Pretrained,
    SelfAttention,
    Settings,
    StepDrafter,
    StepModel,
    Tap,
    Weights,
)

FLAGS = ("norm_before_residual", "norm_before_fc", "norm_output")


class FirstLayer:
    """Attends over the token's embedding and the state, side by side."""

    def __init__(self, weights: Weights, name: str, spec: LayerSpec, config: Settings) -> None:
        self._kernels, self._norms_residual = weights.kernels, config.flag("norm_before_residual")
        self._token_norm = spec.norm(weights, f"{name}.input_layernorm")
        self._state_norm = spec.norm(weights, f"{name}.hidden_norm")
        self.attention = SelfAttention(weights, name, spec, norm=False, inputs=2 * spec.hidden)
        self.mlp = Mlp(weights, name, spec, config.integer("intermediate_size"))

    def inputs(self, embedded: mx.array, states: mx.array) -> tuple[mx.array, mx.array]:
        """The attention's input, and the residual to add to its output."""
        normed = self._kernels.rms_norm(states, self._state_norm)
        both = mx.concatenate([self._kernels.rms_norm(embedded, self._token_norm), normed], axis=1)
        return both, normed if self._norms_residual else states


class Eagle3Model(StepModel):
    def __init__(self, weights: Weights, *kinds: str) -> None:
        """`kinds` are those that its config may name."""
        config = weights.config.within("transformer_layer_config", "eagle_config")
        check_kind(config, *kinds)
        config.require(is_causal=True, layer_ids=None)
        if not (weights.has("lm_head.weight") or weights.target.config.get("tie_word_embeddings")):
            config.require(tie_word_embeddings=False)  # SGLang would take the embedding as its head
        original = weights.has("midlayer.hidden_norm.weight")
        name = "midlayer" if original else "layers.0"
        spec = LayerSpec.read(weights, config, weights.has(f"{name}.self_attn.q_norm.weight"))
        self.kernels, self.taps = weights.kernels, _read_taps(config, weights)

        self.config, self._fc = config, _read_fc(weights, spec, config, self.taps)
        self.specs = [spec.with_window(window) for window in read_windows(config)]
        first, *later = self.specs
        self._first = FirstLayer(weights, name, first, config)
        self._later = [
            _later_layer(weights, f"layers.{i}", layer_spec, config)
            for i, layer_spec in enumerate(later, start=1)
        ]
        self.layers = [self._first, *self._later]
        shares_head = not weights.has("lm_head.weight")
        self.state_size = weights.tap_size("final") if shares_head else None
        self._norm = spec.norm(weights, "norm", unit=self.state_size)
        self._norms_output = config.flag("norm_output")
        self._embed = read_embedding(weights, spec.hidden)
        self.head, _ = read_head(weights, spec.hidden)

    def read(self, taps: Mapping[Tap, mx.array]) -> mx.array:
        return self._fc(taps)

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
        for layer, cache in zip(self._later, caches[1:], strict=True):
            x = layer.run(x, layout, cache)
        normed = self.kernels.rms_norm(x, self._norm)
        return normed, normed if self._norms_output else x


def _read_fc(
    weights: Weights, spec: LayerSpec, config: Settings, taps: list[int]
) -> Callable[[Mapping[Tap, mx.array]], mx.array]:
    each, whole = config.flag("fc_norm", config.flag("use_aux_norm")), config.flag("norm_before_fc")
    if not (each or whole):
        return weights.tap_projection("fc", spec.hidden, taps)
    kernels, count, size = weights.kernels, len(taps), weights.target.hidden_size
    norms = [spec.norm(weights, f"fc_norm.{i}", size) for i in range(count * each)]
    norm = spec.norm(weights, "input_norm", count * size) if whole else None
    fc = kernels.projection([weights.matrix("fc", spec.hidden, count * size)], norm)

    def read(given: Mapping[Tap, mx.array]) -> mx.array:
        parts = [given[tap] for tap in taps]
        return fc(mx.concatenate(list(map(kernels.rms_norm, parts, norms)) or parts, axis=1))

    return read


def _later_layer(
    weights: Weights, name: str, spec: LayerSpec, config: Settings
) -> Layer[SelfAttention]:
    attention, size = SelfAttention(weights, name, spec), config.integer("intermediate_size")
    return Layer(weights.kernels, attention, Mlp(weights, name, spec, size))


def _read_taps(config: Settings, weights: Weights) -> list[int]:
    """speculators and vLLM, like the original, number a state by the layer that it enters. Inside
    `eagle_config`, and in `target_layer_ids`, it is the layer that it leaves."""
    key, depth = "eagle_aux_hidden_state_layer_ids", weights.target.depth
    if weights.config.get(key) is not None:
        return [i - 1 for i in weights.config.items(key, int)]
    listed = config.items(key, int, [1, depth // 2 - 1, depth - 4])
    return config.items("target_layer_ids", int, listed)


class Eagle3Drafter(StepDrafter[Eagle3Model]):
    """Drafts a token at a time, from three of the target's taps."""

    other_names: ClassVar = {
        f"^aux_norm_{level}": f"fc_norm.{i}" for i, level in enumerate(["low", "mid", "high"])
    }
    default_recipe: ClassVar[dict[str, object]] = STEP_RECIPE | {"taps": None}

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        weights: str = "stored",
        draft_vocab: str | os.PathLike[str] | int | None = None,
        recipe: dict[str, object] | None = None,
        text_vocab: int | None = None,
    ) -> None:
        super().__init__(path, weights, draft_vocab, text_vocab)
        self.recipe = read_recipe(self.default_recipe, recipe)
        self.unroll = self.recipe.integer("depth", high=255)
        self.regression = self.recipe.number("regression")

    @property
    def name(self) -> str:
        return "eagle3"

    def build(self, weights: Weights) -> Eagle3Model:
        model = Eagle3Model(weights, "eagle3")
        self.taps = tuple(dict.fromkeys(model.taps))
        return model

    def new_config(self, target: Target) -> dict[str, Any]:
        """With EAGLE-3.1's `norm_output`, which keeps the state's size over the steps."""
        recipe, depth, window = self.recipe, target.depth, self.recipe.integer("window", low=0)
        taps = sorted({min(1, depth - 1), max(0, depth // 2 - 1), max(0, depth - 4)})
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            **layer_config(recipe, target),
            "layer_types": ["sliding_attention" if window else "full_attention"],
            "sliding_window": window or None,
            "target_layer_ids": recipe.items("taps", int, taps),
            "norm_output": True,
            **super().new_config(target),
        }

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        return {"norm.weight": FINAL_GAIN_START}

    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        model = self.model
        if "fc_norm.0.weight" in tensors and model.config.flag("norm_before_fc"):
            raise cannot_export(model.config, "both fc_norm and norm_before_fc")
        for name in [name for name in tensors if name.startswith("midlayer.")]:
            tensors[name.replace("midlayer", "layers.0")] = tensors.pop(name)
        # speculators leaves these two as uninitialised memory if the file lacks them.
        theirs = Pretrained(target.source)
        for name, path in {"embed_tokens": theirs.embedding, "lm_head": theirs.head}.items():
            tensors.setdefault(f"{name}.weight", theirs.tensor(f"{path}.weight"))
        return {
            "speculators_model_type": "eagle3",
            "architectures": ["Eagle3Speculator"],
            "transformer_layer_config": exported_layers(model.config, model.specs, target),
            "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in model.taps],
            **{flag: model.config.flag(flag) for flag in FLAGS},
            "fc_norm": "fc_norm.0.weight" in tensors,
            "speculative_tokens": 3,
        }
