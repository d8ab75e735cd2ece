"""Writes 4-bit checkpoints of about 1B random parameters, one for each tuned family."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes
from tokenizers import Tokenizer, models

COMMON = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "tie_word_embeddings": True}
# The head sizes, vocabularies and layer patterns are those of the published models.
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "qwen2": {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 18,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
    },
    "qwen3": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 14,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 1e6,
        "vocab_size": 151936,
    },
    "qwen3_5": {
        "hidden_size": 1280,
        "intermediate_size": 4608,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": 248320,
    },
    "gemma4_text": {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 15,
        "num_kv_shared_layers": 5,
        "vocab_size": 262144,
    },
}


def write_random_model(family: str, folder: Path) -> None:
    config = {"model_type": family, **COMMON, **CONFIGS[family]}
    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(dict(config)))
    nn.quantize(model, group_size=64, bits=4)  # lazy: only the shapes are used

    rng, weights = np.random.default_rng(0), {}
    for name, value in dict(tree_flatten(model.parameters())).items():
        if value.dtype == mx.uint32:
            weights[name] = mx.array(rng.integers(0, 2**32, value.shape, np.uint32))
        else:
            # Codes are uniform from 0 to 15, so these give weights with no mean and a usual size.
            constant = {"scales": 2**-8, "biases": -7.5 * 2**-8}.get(name.rpartition(".")[2])
            floats = value if constant is None else mx.full(value.shape, constant)
            weights[name] = floats.astype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config["quantization"] = {"group_size": 64, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
