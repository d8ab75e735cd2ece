"""Builds the Llama family's network from mlx-lm's modules."""

import mlx.nn as nn

from specdec.kernels import AttentionSpec, Kernels, LayerParts, Norm
from specdec.progress import Progress
from specdec.target.layers import Layer, Network
from specdec.target.rope import read_rope
from specdec.weights import Converter


def build_llama(
    model: nn.Module, kernels: Kernels, converter: Converter, progress: Progress
) -> Network:
    """Empties `model` layer by layer, so that its weights never sit whole in memory."""
    body, args = model.model, model.args

    def norm(module: nn.RMSNorm) -> Norm:
        return kernels.norm(converter.vector(module.weight), module.eps)

    def layer(module: nn.Module) -> Layer:
        m, attention = converter.matrices(module), module.self_attn
        spec = AttentionSpec(
            attention.n_heads,
            attention.n_kv_heads,
            attention.head_dim,
            attention.scale,
            read_rope(attention.rope),
            window=args.sliding_window if module.use_sliding else 0,
            half_cache=converter.name != "f32",
        )
        parts = LayerParts(
            qkv=kernels.projection(
                [m[f"self_attn.{name}_proj"] for name in "qkv"], norm(module.input_layernorm)
            ),
            attention=kernels.attention(spec),
            out=kernels.projection([m["self_attn.o_proj"]]),
            gate_up=kernels.projection(
                [m["mlp.gate_proj"], m["mlp.up_proj"]],
                norm(module.post_attention_layernorm),
                "silu",
            ),
            down=kernels.projection([m["mlp.down_proj"]]),
        )
        return Layer(kernels, parts)

    embedding = head = kernels.projection([converter.matrices(body.pop("embed_tokens"))[""]])
    if "lm_head" in model:
        head = kernels.projection([converter.matrices(model.pop("lm_head"))[""]])
    layers, depth = [], len(body.layers)
    while body.layers:
        layers.append(layer(body.layers.pop(0)))
        progress(len(layers), depth)
    return Network(
        kernels, embedding, layers, norm(body.norm), head, args.vocab_size, args.hidden_size
    )
