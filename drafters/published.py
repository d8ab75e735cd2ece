"""What the published layouts have in common around their layers."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from specdec import SpecdecError, Target
from specdec.learned import Head, LayerSpec, Settings, Weights

# A config may also name the kind that its own extends, so each comes before that one.
KINDS = ("domino", "dspark", "dflash2", "dflash", "peagle", "eagle3", "medusa")
# Keys by which vLLM or SGLang would draft otherwise, with the values that change nothing.
NEUTRAL: dict[str, object] = {
    "logit_scale": 1,
    "use_aux_hidden_state": True,
    "dspark_config": None,
    "dspark_draft_topk": None,
    "dual_chunk_attention_config": None,
}


def read_embedding(weights: Weights, hidden: int) -> Callable[[mx.array], mx.array]:
    """The drafter's own copy if it has one, and otherwise the target's."""
    if not weights.has("embed_tokens.weight"):
        if hidden != weights.target.hidden_size:
            raise weights.config.error("has a hidden size of its own, but no embed_tokens.weight")
        return weights.target.embed
    table = weights.table("embed_tokens.weight", weights.target.vocab_size, hidden)
    return weights.kernels.projection([table]).lookup


def read_head(weights: Weights, hidden: int) -> tuple[Head, int]:
    """The drafter's own head if it has one, with its row count before any draft_vocab.json."""
    weights.skip("t2d")  # the inverse of d2t, for training
    weights.skip("verifier_")
    full = weights.target.vocab_size
    size, ids = weights.config.integer("draft_vocab_size", full), None
    if size != full or weights.has("d2t"):  # it holds offsets, not ids
        ids = (np.arange(size) + np.asarray(weights.array("d2t", size), np.int64)).tolist()
    has_own = size != full or weights.has("lm_head.weight")
    return weights.head(weights.matrix("lm_head", size, hidden) if has_own else None, ids), size


def read_windows(config: Settings) -> list[int]:
    """For each layer, the tokens that a row sees; 0 is all."""
    depth = config.integer("num_hidden_layers", high=256)
    kinds = config.items("layer_types", str, ["full_attention"] * depth)
    if len(kinds) != depth or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise config.error(f"needs {depth} layer_types, each full_attention or sliding_attention")
    return [config.integer("sliding_window") if k == "sliding_attention" else 0 for k in kinds]


def check_kind(config: Settings, *wanted: str) -> None:
    """Refuses a config.json that is of another kind, or that asks for maths that we lack."""
    config.require(**NEUTRAL)
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    named += str(config.within("dflash_config").get("projector_type"))
    kind = next((k for k in KINDS if k in named), wanted[0])
    if kind not in wanted:
        raise config.error(f"describes a drafter of the kind {kind}", f"Use drafter={kind}.")


def cannot_export(config: Settings, cause: str) -> SpecdecError:
    return config.error(f"has {cause}, which speculators cannot express", "It cannot be exported.")


def exported_layers(config: Settings, specs: Sequence[LayerSpec], target: Target) -> dict[str, Any]:
    """speculators' `transformer_layer_config`."""
    spec, windows = specs[0], [layer.attention.window for layer in specs]
    if spec.hidden != target.hidden_size:
        raise cannot_export(config, "a hidden size that is not its target's")
    if len(set(windows) - {0}) > 1:
        raise cannot_export(config, "windows of several sizes")
    if spec.attention.rope.interleaved:
        raise cannot_export(config, "interleaved RoPE")
    rope = config.rope_parameters()
    if 2 * len(spec.attention.rope.frequencies) != spec.attention.head_dim:
        raise cannot_export(config, "RoPE on a part of each head")
    return {
        "model_type": "qwen3" if spec.head_norms else "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": spec.hidden,
        "intermediate_size": config.integer("intermediate_size"),
        "num_hidden_layers": len(specs),
        "num_attention_heads": spec.attention.heads,
        "num_key_value_heads": spec.attention.kv_heads,
        "head_dim": spec.attention.head_dim,
        "hidden_act": "silu",
        "attention_bias": spec.bias,
        "rms_norm_eps": spec.eps,
        "max_position_embeddings": config.get("max_position_embeddings", target.context_length),
        "rope_parameters": {
            k: v for k, v in rope.items() if k not in ("partial_rotary_factor", "rope_dim")
        },
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        "use_sliding_window": any(windows),
        "sliding_window": max(windows) or None,
    }
