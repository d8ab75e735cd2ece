"""Configs that mlx-lm alone would misread, and their logits in transformers.

With the `oracles` extra, `PYTHONPATH=tests python -m support.config_cases` writes the logits.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from support.architectures import GEMMA4_TEXT, GENERIC, MORE_TUNED, QWEN3, TUNED
from support.tiny import LLAMA, random_tokens, write_checkpoint

FIXTURE = Path(__file__).parents[1] / "target/transformers_logits.safetensors"
TOKENS, ROWS = random_tokens(40), [5, 15, 16, 39]  # longrope switches after row 15
ABSENT = object()

QWEN2, QWEN3_5, GEMMA3 = TUNED["qwen2"], TUNED["qwen3_5"], MORE_TUNED["gemma3_text"]
ALTERNATING = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 8.0}
FACTORS = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": list(range(1, 17, 2))}
LONGROPE = FACTORS | {"rope_type": "longrope", "original_max_position_embeddings": 16}
BASE = {"rope_theta": 300.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8}
GLM = LLAMA | {"model_type": "glm", "head_dim": 16, "attention_bias": False, "pad_token_id": 0}
MINICPM3 = LLAMA | {
    "model_type": "minicpm3",
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
    "dim_model_base": 16,
    "scale_depth": 1.4,
    "scale_emb": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "rope_scaling": LONGROPE,
}

# Each is the config that shapes the weights, and the changes to its text model's fields.
CASES = {
    "mistral window": (LLAMA, {"model_type": "mistral", "sliding_window": 8}),
    "qwen2 window": (QWEN2, QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen2 unused window": (QWEN2, {"sliding_window": 8, "max_window_layers": 0}),
    "qwen3 window": (QWEN3, QWEN_WINDOW | {"layer_types": ALTERNATING}),
    "qwen2 default base": (QWEN2, {"rope_theta": ABSENT}),
    "nested base wins": (LLAMA, {"rope_theta": 1e4, "rope_parameters": LLAMA3 | BASE}),
    "base beside nested scaling": (LLAMA, BASE | {"rope_parameters": LINEAR}),
    "dynamic": (LLAMA, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0} | BASE}),
    "yarn": (QWEN3, {"rope_scaling": YARN | {"attention_factor": 1.4, "truncate": False}}),
    "yarn with no original": (QWEN2, {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn with one mscale": (LLAMA, {"rope_scaling": YARN | {"mscale": 0.5, "beta_fast": 4}}),
    "llama longrope": (LLAMA, {"rope_scaling": LONGROPE}),
    "llama relu": (LLAMA, {"hidden_act": "relu"}),
    "qwen3 gelu in a window": (QWEN3, QWEN_WINDOW | {"hidden_act": "gelu", "max_window_layers": 1}),
    "head with no word on tying": (LLAMA, {"tie_word_embeddings": ABSENT}),
    "head that is said to be tied": (QWEN3, {"tie_word_embeddings": True}),
    "qwen3_5 older keys": (
        QWEN3_5,
        BASE | {"rope_parameters": ABSENT, "rope_scaling": YARN, "partial_rotary_factor": 0.5},
    ),
    "gemma4 defaults": (
        TUNED["gemma4 large"],
        dict.fromkeys(("final_logit_softcapping", "num_kv_shared_layers"), ABSENT),
    ),
    "gemma4 last layer": (
        GEMMA4_TEXT,
        {"layer_types": [*ALTERNATING * 2, "sliding_attention", "sliding_attention"]},
    ),
    "gemma3 nested": (
        GEMMA3,
        {
            "sliding_window_pattern": ABSENT,
            "layer_types": ALTERNATING,
            "rope_parameters": {
                "full_attention": LINEAR | {"rope_theta": 1e3},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "gemma2 window": (GENERIC["gemma2"], {"sliding_window": 8, "tie_word_embeddings": True}),
    "phi3 longrope in a window": (
        MORE_TUNED["phi3"],
        {
            "rope_scaling": FACTORS | {"type": "longrope"},
            "original_max_position_embeddings": 16,
            "sliding_window": 24,
        },
    ),
    "glm partial": (GLM, {"partial_rotary_factor": 0.5}),
    "minicpm3 tied": (MINICPM3, {}),
    "granite scaling": (MORE_TUNED["granite"], {"rope_parameters": YARN | BASE}),
    "starcoder2 window": (GENERIC["starcoder2"], {"sliding_window": 8, "hidden_act": "relu2"}),
}


def write_case(folder, base, changes):
    config = json.loads((write_checkpoint(folder, base) / "config.json").read_text())
    text = config.get("text_config", config)
    text |= changes
    for field in [field for field, value in changes.items() if value is ABSENT]:
        del text[field]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits_in_transformers(folder):
    """Each row has a pass of its own, since longrope's frequencies depend on a pass's length."""
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    with torch.no_grad():
        passes = [model(torch.tensor([TOKENS[: row + 1]]), use_cache=False) for row in ROWS]
    return np.stack([output.logits[0, -1].numpy() for output in passes])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: write_case(Path(scratch, name), *case) for name, case in CASES.items()}
        save_file({name: logits_in_transformers(f) for name, f in folders.items()}, FIXTURE)
