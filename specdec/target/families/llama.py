"""Llama, and the pre-norm decoders that differ from it in a few names or factors."""

from dataclasses import dataclass
from typing import Any

import mlx.nn as nn

from specdec.checkpoints.rotary import LongRotary
from specdec.kernels import Matrix, MixtureSpec
from specdec.target.families.builder import QKV, Builder
from specdec.target.families.stack import PreNormStack, Scales
from specdec.target.layer import FeedForward, Layer, Mixer, MixtureOfExperts
from specdec.target.long_rope import LongRopeNetwork
from specdec.target.network import Network


@dataclass(frozen=True)
class Experts:
    block: str  # the layer's module that holds `switch_mlp`
    router: str  # its matrix in that module


@dataclass(frozen=True)
class LlamaLike:
    qkv: tuple[str, ...] = QKV
    experts: Experts | None = None  # a layer that lacks them has a gated MLP

    def __call__(self, model: nn.Module, builder: Builder) -> Network:
        args, body, kernels = model.args, model.model, builder.kernels
        scales = Scales(
            getattr(args, "embedding_multiplier", 1.0),
            getattr(args, "residual_multiplier", 1.0),
            1 / getattr(args, "logits_scaling", 1.0),
        )
        longs, rope = [], body.layers[0].self_attn.rope

        def layer(module: nn.Module) -> Layer[Mixer]:
            for norm in (module.input_layernorm, module.post_attention_layernorm):
                norm.eps /= scales.residual**2  # as `Scales` explains
            m = builder.converter.matrices(module)
            attention = module.self_attn
            heads = args.num_attention_heads
            sizes = heads, args.num_key_value_heads, m["self_attn.o_proj"].inputs // heads
            if isinstance(both := attention.rope, LongRotary):
                attention.rope = both.long
                longs.append(builder.attention(attention, *sizes))
                attention.rope = both.short
            mixer = builder.mixer(module, m, builder.attention(attention, *sizes), self.qkv)
            return Layer(kernels, mixer, self._feed_forward(module, m, args, builder))

        embedding, head = builder.take_embedding_and_head(model)
        layers, norm = builder.take_layers(body, layer), builder.norm(body.norm)
        stack = PreNormStack(kernels, embedding, layers, norm, head, args.vocab_size, scales=scales)
        return LongRopeNetwork(stack, stack.with_attention(longs), rope.switch) if longs else stack

    def _feed_forward(
        self, module: nn.Module, m: dict[str, Matrix], args: Any, builder: Builder
    ) -> FeedForward:
        norm, experts = module.post_attention_layernorm, self.experts
        if experts is None or "switch_mlp" not in module[experts.block]:
            return builder.mlp(norm, m)
        gate, up, down = (m[f"{experts.block}.switch_mlp.{n}_proj"] for n in ("gate", "up", "down"))
        routing = args.num_experts_per_tok, getattr(args, "norm_topk_prob", True)
        router = m[f"{experts.block}.{experts.router}"]
        spec = MixtureSpec(builder.norm(norm), router, gate, up, down, *routing)
        return MixtureOfExperts(builder.kernels.mixture(spec))
