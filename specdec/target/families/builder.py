"""The steps that all families share in turning mlx-lm's modules into ours.

Modules are taken out of the model as they are converted, so that the original weights never sit
whole in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import mlx.nn as nn
from mlx_lm.models import gemma3_text

from specdec.checkpoints.rotary import read_rope
from specdec.kernels import (
    Activation,
    Attention,
    AttentionSpec,
    Kernels,
    Matrix,
    MixtureSpec,
    Norm,
    Projection,
    SharedExpert,
)
from specdec.system.progress import Progress
from specdec.target.layer import FeedForward, GatedMlp, Mixer, MixtureOfExperts
from specdec.weights import Converter

L = TypeVar("L")
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


@dataclass(frozen=True)
class Experts:
    block: str  # the layer's module that holds `switch_mlp`
    router: str  # its matrix in that module


@dataclass(frozen=True)
class Builder:
    kernels: Kernels
    converter: Converter
    progress: Progress
    kv_bits: int = 0
    rope_axes: tuple[int, ...] = ()

    @property
    def half_cache(self) -> bool:
        return self.converter.name.partition("+")[0] != "f32"

    def norm(self, module: nn.Module) -> Norm:
        gain = self.converter.vector(module.weight)
        if offset := gain_offset(module):
            gain = gain.astype(self.kernels.dtype or gain.dtype) + offset
        return self.kernels.norm(gain, module.eps)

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

    def attention(self, module: nn.Module, *sizes: int, **options: Any) -> Attention:
        return self.kernels.attention(self.attention_spec(module, *sizes, **options))

    def attention_spec(
        self, module: nn.Module, heads: int, kv_heads: int, head_dim: int, **options: Any
    ) -> AttentionSpec:
        options.setdefault("window", getattr(module, "window", 0))  # as `patch_model` set it
        rope = read_rope(module.rope)
        if self.rope_axes:
            pairs = len(rope.frequencies)
            rope = replace(rope, axes=(self.rope_axes + (0,) * pairs)[:pairs])
        return AttentionSpec(
            heads,
            kv_heads,
            head_dim,
            module.scale,
            rope,
            half_cache=self.half_cache,
            cache_bits=self.kv_bits,
            query_norm=self.norm(module.q_norm) if "q_norm" in module else None,
            key_norm=self.norm(module.k_norm) if "k_norm" in module else None,
            **options,
        )

    def mixer(
        self,
        module: nn.Module,
        matrices: dict[str, Matrix],
        attention: Attention,
        inputs: tuple[str, ...] = QKV,
        output: str = "self_attn.o_proj",
    ) -> Mixer:
        projection, norm = self.kernels.projection, self.norm(module.input_layernorm)
        qkv = projection([matrices[name] for name in inputs], norm)
        return Mixer(qkv, attention, projection([matrices[output]]))

    def mlp(
        self, norm: nn.Module, matrices: dict[str, Matrix], activation: Activation = "silu"
    ) -> GatedMlp:
        down, projection = matrices["mlp.down_proj"], self.kernels.projection
        if both := matrices.get("mlp.gate_up_proj"):
            gate, up = (both.take(slice(first, first + down.inputs)) for first in (0, down.inputs))
        else:
            gate, up = matrices["mlp.gate_proj"], matrices["mlp.up_proj"]
        return GatedMlp(projection([gate, up], self.norm(norm), activation), projection([down]))

    def feed_forward(
        self, module: nn.Module, m: dict[str, Matrix], args: Any, experts: Experts | None
    ) -> FeedForward:
        """The layer's experts, or if it has none its gated MLP."""
        norm = module.post_attention_layernorm
        if experts is None or "switch_mlp" not in module[experts.block]:
            return self.mlp(norm, m)

        def mlp_of(owner: str) -> list[Matrix]:
            return [m[f"{experts.block}.{owner}.{name}_proj"] for name in ("gate", "up", "down")]

        scorer = m.get(f"{experts.block}.shared_expert_gate")
        shared = SharedExpert(scorer, *mlp_of("shared_expert")) if scorer else None
        routing = args.num_experts_per_tok, getattr(args, "norm_topk_prob", True)
        router, (gate, up, down) = m[f"{experts.block}.{experts.router}"], mlp_of("switch_mlp")
        spec = MixtureSpec(self.norm(norm), router, gate, up, down, *routing, shared)
        return MixtureOfExperts(self.kernels.mixture(spec))


def gain_offset(norm: nn.Module) -> float:
    """What a norm adds to its stored weights to get its gain: 1 in Gemma 3, else 0."""
    return float(isinstance(norm, gemma3_text.RMSNorm))
