"""Gemma 3, and Gemma 4, which adds shared KV, per-layer inputs and a soft cap on the logits."""

from collections.abc import Iterator, Sequence
from typing import Self

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gemma3_text import clip_residual

from specdec.errors import SpecdecError
from specdec.kernels import AttentionSpec, LayerCache, Layout, Norm
from specdec.target.families.builder import Builder
from specdec.target.families.stack import Stack


class GemmaLayer:
    """Norms each sublayer's output as well as its input, then mixes in its per-layer input."""

    def __init__(self, module: nn.Module, window: int, builder: Builder) -> None:
        m = builder.converter.matrices(module)
        attention = module.self_attn
        self.owns_cache = "k_proj" in attention
        self.spec = builder.attention_spec(
            attention,
            attention.n_heads,
            attention.n_kv_heads,
            attention.head_dim,
            window=window if attention.is_sliding else 0,
            norm_values="layer_scalar" in module,  # both are new in Gemma 4
            shared=not self.owns_cache,
        )
        names = "q" if not self.owns_cache else "qkv" if "v_proj" in attention else "qkk"
        inputs = tuple(f"self_attn.{name}_proj" for name in names)
        self.attention = builder.mixer(module, m, builder.kernels.attention(self.spec), inputs)
        self._mlp = builder.mlp(module.pre_feedforward_layernorm, m, "gelu")
        self._kernels, self._scale = builder.kernels, float(module.get("layer_scalar", 1))
        self._after_attention = builder.norm(module.post_attention_layernorm)
        self._after_mlp = builder.norm(module.post_feedforward_layernorm)
        self.nbytes = self.attention.nbytes + self._mlp.nbytes
        if "per_layer_input_gate" in m:
            self._input_gate = builder.kernels.projection([m["per_layer_input_gate"]])
            self._input_projection = builder.kernels.projection([m["per_layer_projection"]])
            self._after_input = builder.norm(module.post_per_layer_input_norm)
            self.nbytes += self._input_gate.nbytes + self._input_projection.nbytes

    def run(
        self, x: mx.array, layout: Layout, caches: list[LayerCache], layer_input: mx.array | None
    ) -> mx.array:
        add_normed = self._add_clipped if x.dtype == mx.float16 else self._kernels.rms_norm
        x = add_normed(self.attention(x, layout, caches), self._after_attention, x)
        mlp = self._mlp(x)
        if layer_input is None:
            return add_normed(mlp, self._after_mlp, x, self._scale)
        x = add_normed(mlp, self._after_mlp, x)
        gated = self._kernels.gate("gelu", self._input_gate(x), layer_input)
        return add_normed(self._input_projection(gated), self._after_input, x, self._scale)

    def _add_clipped(
        self, x: mx.array, norm: Norm, residual: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        """As `rms_norm` with a residual, but clipped: Gemma's residual stream overflows float16."""
        x = clip_residual(residual, self._kernels.rms_norm(x, norm))
        return x if scale == 1 else x * scale


class PerLayerInputs:
    """A short vector for each layer, from a second embedding and a projection of the first."""

    def __init__(self, body: nn.Module, builder: Builder) -> None:
        self._kernels, self._size = builder.kernels, body.hidden_size_per_layer_input
        self._table = builder.take_projection(body, "embed_tokens_per_layer")
        self._projection = builder.take_projection(body, "per_layer_model_projection")
        self._norm = builder.norm(body.per_layer_projection_norm)
        self.nbytes = self._projection.nbytes

    def __call__(self, tokens: mx.array, x: mx.array) -> list[mx.array]:
        def by_layer(y: mx.array) -> mx.array:  # (layers * rows, size)
            return y.reshape(len(x), -1, self._size).swapaxes(0, 1).reshape(-1, self._size)

        projected = by_layer(self._projection(x) * x.shape[1] ** -0.5)
        looked_up = by_layer(self._table.lookup(tokens) * self._size**0.5)
        inputs = self._kernels.rms_norm(projected, self._norm, looked_up, 2**-0.5)
        return list(mx.split(inputs, len(inputs) // len(x)))


class GemmaStack(Stack[GemmaLayer]):
    def __init__(self, model: nn.Module, builder: Builder) -> None:
        body = model.model
        embedding, head = builder.take_embedding_and_head(model)
        self._inputs = PerLayerInputs(body, builder) if "embed_tokens_per_layer" in body else None
        window = model.args.sliding_window
        layers = builder.take_layers(body, lambda module: GemmaLayer(module, window, builder))
        norm = builder.norm(body.norm)
        super().__init__(builder.kernels, embedding, layers, norm, head, body.vocab_size)
        self.nbytes += self._inputs.nbytes if self._inputs else 0
        self._cache_of = getattr(body, "previous_kvs", list(range(self.depth)))
        self._cap = getattr(model, "final_logit_softcapping", None)
        self._input_of = list(range(self.depth))  # which of the per-layer inputs each layer takes

    @property
    def cache_specs(self) -> list[AttentionSpec]:
        return [layer.spec for layer in self.layers if layer.owns_cache]

    def new_caches(self) -> list[LayerCache]:
        # The layers that own a cache come first, so a layer's number is also its cache's.
        return [layer.attention.attend.new_cache() for layer in self.layers if layer.owns_cache]

    def with_layers(self, kept: Sequence[int]) -> Self:
        for i in kept:
            if (source := self._cache_of[i]) not in kept:
                raise SpecdecError(
                    f"Layer {i} reads the keys and values of layer {source}. "
                    f"Keep layer {source}, or leave out layer {i} too."
                )
        stack = super().with_layers(kept)
        stack._cache_of = [kept.index(self._cache_of[i]) for i in kept]
        stack._input_of = [self._input_of[i] for i in kept]
        return stack

    def _residual_stream(
        self, tokens: mx.array, layout: Layout, caches: list[list[LayerCache]], wanted: list[int]
    ) -> Iterator[tuple[int, mx.array]]:
        x = self.embedding.lookup(tokens) * self.hidden_size**0.5
        yield -1, x
        inputs = self._inputs(tokens, x) if self._inputs else None
        for i, layer in enumerate(self.layers):
            layer_input = inputs[self._input_of[i]] if inputs else None
            x = layer.run(x, layout, caches[self._cache_of[i]], layer_input)
            yield i, x

    def _logits(self, x: mx.array) -> mx.array:
        return self.kernels.soft_cap(self.head(x), self._cap) if self._cap else self.head(x)
