"""The steps that all families share in turning mlx-lm's modules into ours.

Modules are taken out of the model as they are converted, so that the original weights never sit
whole in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.nn as nn

from specdec.kernels import Activation, Attention, AttentionSpec, Kernels, Matrix, Norm, Projection
from specdec.progress import Progress
from specdec.target.layer import GatedMlp, Mixer
from specdec.target.rotary import read_rope
from specdec.weights import Converter

L = TypeVar("L")


@dataclass(frozen=True)
class Builder:
    kernels: Kernels
    converter: Converter
    progress: Progress
    kv_bits: int = 0

    def norm(self, module: nn.Module) -> Norm:
        return self.kernels.norm(self.converter.vector(module.weight), module.eps)

    def take_projection(self, owner: nn.Module, name: str) -> Projection:
        return self.kernels.projection([self.converter.matrices(owner.pop(name))[""]])

    def take_embedding_and_head(self, model: nn.Module) -> tuple[Projection, Projection]:
        embedding = self.take_projection(model.model, "embed_tokens")
        head = self.take_projection(model, "lm_head") if "lm_head" in model else embedding
        return embedding, head

    def take_layers(self, body: nn.Module, build: Callable[[nn.Module], L]) -> list[L]:
        layers, depth = [], len(body.layers)
        while body.layers:
            layers.append(build(body.layers.pop(0)))
            self.progress(len(layers), depth)
        return layers

    def attention(
        self, module: nn.Module, heads: int, kv_heads: int, head_dim: int, **options: Any
    ) -> Attention:
        options.setdefault("window", getattr(module, "window", 0))  # as `amend` set it
        spec = AttentionSpec(
            heads,
            kv_heads,
            head_dim,
            module.scale,
            read_rope(module.rope),
            half_cache=self.converter.name.partition("+")[0] != "f32",
            cache_bits=self.kv_bits,
            query_norm=self.norm(module.q_norm) if "q_norm" in module else None,
            key_norm=self.norm(module.k_norm) if "k_norm" in module else None,
            **options,
        )
        return self.kernels.attention(spec)

    def mixer(
        self,
        module: nn.Module,
        matrices: dict[str, Matrix],
        attention: Attention,
        inputs: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output: str = "self_attn.o_proj",
    ) -> Mixer:
        projection, norm = self.kernels.projection, self.norm(module.input_layernorm)
        qkv = projection([matrices[name] for name in inputs], norm)
        return Mixer(qkv, attention, projection([matrices[output]]))

    def mlp(
        self, norm: nn.Module, matrices: dict[str, Matrix], activation: Activation = "silu"
    ) -> GatedMlp:
        gate, up, down = (matrices[f"mlp.{name}_proj"] for name in ("gate", "up", "down"))
        projection = self.kernels.projection
        return GatedMlp(projection([gate, up], self.norm(norm), activation), projection([down]))
