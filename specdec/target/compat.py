"""Bridges the gaps between what transformers saves and what mlx-lm reads."""

from typing import Any

from mlx_lm.models import gpt2


def load_options(config: dict[str, Any]) -> dict[str, Any]:
    """Arguments for mlx-lm's `load_model`."""
    changes = _older_rope_keys(config)
    kind, text = config.get("model_type", ""), config.get("text_config") or {}
    if kind == "gemma4" and "vocab_size" in text:
        changes |= {"vocab_size": text["vocab_size"], "text_config": _global_heads(text) | text}
    if kind == "gemma4_text":
        changes |= _global_heads(config)
    if kind.startswith("qwen3_5") and "full_attention" in text.get("layer_types", []):
        interval = text["layer_types"].index("full_attention") + 1
        changes["text_config"] = {"full_attention_interval": interval, **text}
    if kind == "gpt2":
        changes["n_ctx"] = config.get("n_positions")
        classes = PrefixedGPT2, gpt2.ModelArgs
        return {"model_config": changes, "get_model_classes": lambda config: classes}
    return {"model_config": changes}


class PrefixedGPT2(gpt2.Model):
    """transformers saves GPT-2's tensors under `transformer.`."""

    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        unused = ("lm_head.weight", ".attn.masked_bias")  # a tied copy, and a constant
        return super().sanitize(
            {
                k.removeprefix("transformer."): w
                for k, w in weights.items()
                if not k.endswith(unused)
            }
        )


def _global_heads(config: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4's full layers have heads of their own, which transformers lists layer by layer."""
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    first: dict[str, Any] = next(iter((config.get("per_layer_config") or {}).values()), {})
    return {names[key]: value for key, value in first.items() if key in names}


def _older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 saves RoPE's settings under `rope_parameters`. Several of mlx-lm's models,
    Llama among them, would miss them there and silently use a default."""
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in config or "rope_theta" not in rope:
        return {}
    scaled = rope.get("rope_type", "default") != "default"
    return {"rope_theta": rope["rope_theta"]} | ({"rope_scaling": rope} if scaled else {})
