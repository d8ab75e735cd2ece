"""Tiny configs for the tuned families and for the generic path.

mlx-lm is their oracle, so they state each field whose default differs in transformers.
"""

from support.tiny import LLAMA

GEMMA4_TEXT = LLAMA | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": 8,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 64,
    "final_logit_softcapping": 4.0,
    "use_double_wide_mlp": True,
    "tie_word_embeddings": False,
}
QWEN3_5_TEXT = LLAMA | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 48,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 32, "rope_theta": 1e6}

TUNED = {
    "qwen2": LLAMA | {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": QWEN3,
    "qwen3_5": {"model_type": "qwen3_5", "text_config": QWEN3_5_TEXT},
    "gemma4": {"model_type": "gemma4", "vocab_size": 64, "text_config": GEMMA4_TEXT},
    "gemma4 large": GEMMA4_TEXT
    | {
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "sliding llama": LLAMA
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
}

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MAMBA = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "state_size": 8,
    "num_hidden_layers": 2,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "tie_word_embeddings": False,
}
GENERIC = {
    "gpt2": {
        "n_ctx": 256,
        "n_positions": 256,
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
        "vocab_size": 64,
    },
    "gpt_neox": LLAMA
    | {
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10000,
        "rotary_pct": 0.25,
        "hidden_act": "gelu_fast",
        "num_key_value_heads": 4,
    },
    "phi3": LLAMA | {"pad_token_id": 0},
    "starcoder2": LLAMA | {"rope_theta": 1e5, "hidden_act": "gelu"},
    "olmo2": LLAMA,
    "granite": LLAMA
    | {
        "logits_scaling": 2.0,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_bias": False,
        "mlp_bias": False,
        "rope_theta": 1e4,
    },
    "gemma2": LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 144},
    "gemma3_text": LLAMA | {"head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2},
    "cohere2": LLAMA
    | {"rope_theta": 5e4, "head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2},
    "mixtral": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": QWEN3
    | MOE
    | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": LLAMA
    | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1.5e5}},
    "deepseek_v3": LLAMA
    | MOE
    | {
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "num_key_value_heads": 4,
    },
    "llama4": {
        "text_config": LLAMA
        | {
            "model_type": "llama4_text",
            "num_hidden_layers": 4,
            "attention_bias": False,
            "attention_chunk_size": 8,
            "head_dim": 16,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 128,
            "num_experts_per_tok": 1,
            "num_local_experts": 4,
            "rope_scaling": None,
            "rope_theta": 1e4,
            "use_qk_norm": True,
        }
    },
    "mamba": MAMBA | {"time_step_rank": 4},
    "mamba2": MAMBA
    | {
        "num_heads": 4,
        "head_dim": 32,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-5,
        "time_step_limit": [0.0, 100.0],
        "time_step_rank": 4,
    },
    "falcon_h1": LLAMA
    | {
        "head_dim": 16,
        "mamba_d_ssm": 128,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
        "mamba_norm_before_gate": False,
        "rope_theta": 1e4,
        "mlp_multipliers": [0.9, 0.6],
        "ssm_multipliers": [0.4, 0.3, 0.4, 0.5, 0.4],
        **{
            f"{part}_multiplier": 0.9
            for part in ("attention_out", "embedding", "key", "lm_head", "ssm_in", "ssm_out")
        },
    },
    "lfm2": LLAMA
    | {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_ff_dim": 128,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "full_attention"],
    },
    "qwen3_5_moe": {"text_config": QWEN3_5_TEXT | MOE | {"shared_expert_intermediate_size": 32}},
}
GENERIC = {name: config | {"model_type": name} for name, config in GENERIC.items()}
# Tuned families too. `TUNED` stays as it is, since the release's recorded outputs are of those.
MORE_TUNED = {
    name: GENERIC.pop(name)
    for name in ("phi3", "granite", "gemma3_text", "mixtral", "qwen3_moe", "qwen3_5_moe")
}
MORE_TUNED["smollm3"] = LLAMA | {
    "model_type": "smollm3",
    "no_rope_layers": [1, 0],
    "rope_theta": 1e4,
    "pad_token_id": 0,
}
MORE_TUNED["granitemoe"] = MORE_TUNED["granite"] | {
    "model_type": "granitemoe",
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
}
ALL = {"llama": LLAMA} | TUNED | MORE_TUNED | GENERIC
