"""Llama, and the pre-norm decoders that differ from it in a few names or factors."""

from dataclasses import dataclass

import mlx.nn as nn

from specdec.checkpoints.rotary import LongRotary
from specdec.target.families.builder import QKV, Builder, Experts
from specdec.target.families.stack import PreNormStack, Scales
from specdec.target.layer import Layer, Mixer
from specdec.target.long_rope import LongRopeNetwork
from specdec.target.network import Network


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
            return Layer(kernels, mixer, builder.feed_forward(module, m, args, self.experts))

        embedding, head = builder.take_embedding_and_head(model)
        layers, norm = builder.take_layers(body, layer), builder.norm(body.norm)
        stack = PreNormStack(kernels, embedding, layers, norm, head, args.vocab_size, scales=scales)
        return LongRopeNetwork(stack, stack.with_attention(longs), rope.switch) if longs else stack
