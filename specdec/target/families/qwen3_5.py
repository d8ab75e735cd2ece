"""Qwen3.5 and 3.8: Gated DeltaNet layers, with gated attention every few, and perhaps experts."""

import mlx.nn as nn

from specdec.kernels import DeltaSpec, Matrix
from specdec.target.families.builder import Builder, Experts
from specdec.target.families.stack import PreNormStack
from specdec.target.layer import Layer, Mixer

DELTA_INPUTS = tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
EXPERTS = Experts("mlp", router="gate")


def build_qwen3_5(model: nn.Module, builder: Builder) -> PreNormStack:
    args, kernels, vector = model.args, builder.kernels, builder.converter.vector

    def mixer(module: nn.Module, m: dict[str, Matrix]) -> Mixer:
        if not module.is_linear:
            sizes = args.num_attention_heads, args.num_key_value_heads, args.head_dim
            attention = builder.attention(module.self_attn, *sizes, gated=True)
            return builder.mixer(module, m, attention)
        delta = module.linear_attn
        spec = DeltaSpec(
            key_heads=delta.num_k_heads,
            value_heads=delta.num_v_heads,
            key_dim=delta.head_k_dim,
            value_dim=delta.head_v_dim,
            convolution=vector(delta.conv1d.weight),
            a_log=delta.A_log,
            dt_bias=vector(delta.dt_bias),
            norm=builder.norm(delta.norm),
        )
        recurrence = kernels.delta_net(spec)
        return builder.mixer(module, m, recurrence, DELTA_INPUTS, "linear_attn.out_proj")

    def layer(module: nn.Module) -> Layer[Mixer]:
        m = builder.converter.matrices(module)
        return Layer(kernels, mixer(module, m), builder.feed_forward(module, m, args, EXPERTS))

    embedding, head = builder.take_embedding_and_head(model)
    layers, norm = builder.take_layers(model.model, layer), builder.norm(model.model.norm)
    return PreNormStack(kernels, embedding, layers, norm, head, args.vocab_size)
