"""Llama and Mistral, Qwen2 (biases on q, k and v) and Qwen3 (norms on q and k)."""

import mlx.nn as nn

from specdec.target.families.builder import Builder
from specdec.target.families.stack import PreNormStack
from specdec.target.layer import Layer, Mixer


def build_llama(model: nn.Module, builder: Builder) -> PreNormStack:
    def layer(module: nn.Module) -> Layer[Mixer]:
        m, heads = builder.converter.matrices(module), module.self_attn.n_heads
        attention = builder.attention(
            module.self_attn,
            heads,
            module.self_attn.n_kv_heads,
            head_dim=len(m["self_attn.q_proj"].weight) // heads,
        )
        mixer = builder.mixer(module, m, attention)
        return Layer(builder.kernels, mixer, builder.mlp(module.post_attention_layernorm, m))

    embedding, head = builder.take_embedding_and_head(model)
    layers, norm = builder.take_layers(model.model, layer), builder.norm(model.model.norm)
    return PreNormStack(builder.kernels, embedding, layers, norm, head, model.args.vocab_size)
