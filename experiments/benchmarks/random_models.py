"""Writes quantised checkpoints of random weights, in the sizes of published models.

As a command, it writes one at full size and 4 bits, with SmolLM2's tokenizer, for `specdec check`.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes
from tokenizers import Tokenizer, models

from experiments.benchmarks.full_size import TEXT
from specdec.checkpoints.checkpoint import find_checkpoint

COMMON = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "tie_word_embeddings": True}
# The tuned families, at about 1B parameters. The head sizes, vocabularies and layer patterns are
# those of the published models.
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
QWEN3_8B_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
FULL_SIZE = {
    "qwen3-8b": CONFIGS["qwen3"] | QWEN3_8B_SIZES | {"model_type": "qwen3"},
    "qwen3.8-27b": TEXT | {"model_type": "qwen3_5", "mtp_num_hidden_layers": 0},
}

GPT2_SIZES = {  # its gated MLP has as many weights as GPT-2's plain one
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "vocab_size": 50257,
}
SMOL_SIZES = GPT2_SIZES | {  # SmolLM2-135M's, whose many small layers show any overhead
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
EXPERT_SIZES = GPT2_SIZES | {
    "intermediate_size": 768,
    "num_key_value_heads": 4,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}
MAMBA_SIZES = GPT2_SIZES | {  # Mamba-2 130M's
    "num_hidden_layers": 24,
    "intermediate_size": 1536,
    "num_heads": 24,
    "state_size": 128,
    "n_groups": 1,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "layer_norm_epsilon": 1e-5,
    "time_step_limit": [0.0, 100.0],
    "time_step_rank": 48,
}
# A model on the generic path, as a hub name or a config, and a tuned one of its size.
PAIRS: dict[str, tuple[str | dict[str, Any], dict[str, Any]]] = {
    "gpt2": ("openai-community/gpt2", GPT2_SIZES | {"model_type": "llama"}),
    "olmo2": (SMOL_SIZES | {"model_type": "olmo2"}, SMOL_SIZES | {"model_type": "llama"}),
    "gemma2": (GPT2_SIZES | {"model_type": "gemma2"}, GPT2_SIZES | {"model_type": "llama"}),
    "gpt_oss": (EXPERT_SIZES | {"model_type": "gpt_oss"}, EXPERT_SIZES | {"model_type": "mixtral"}),
    "mamba2": (MAMBA_SIZES | {"model_type": "mamba2"}, GPT2_SIZES | {"model_type": "llama"}),
}


def write_random_model(config: dict[str, Any], folder: Path, bits: int) -> None:
    config = COMMON | config
    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(dict(config)))
    nn.quantize(model, group_size=64, bits=bits)  # lazy: only the shapes are used

    # Codes are uniform, so these give weights with no mean and a usual size.
    step = 2.0 ** -(bits + 4)
    grid = {"scales": step, "biases": -(2**bits - 1) / 2 * step}
    rng, weights = np.random.default_rng(0), {}
    for name, value in dict(tree_flatten(model.parameters())).items():
        if value.dtype == mx.uint32:
            weights[name] = mx.array(rng.integers(0, 2**32, value.shape, np.uint32))
        else:
            constant = grid.get(name.rpartition(".")[2])
            floats = value if constant is None else mx.full(value.shape, constant)
            weights[name] = floats.astype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config["quantization"] = {"group_size": 64, "bits": bits}
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=FULL_SIZE)
    parser.add_argument("folder", type=Path, help="a new folder")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Name a new folder.")
    small = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    args.folder.mkdir(parents=True)
    write_random_model(FULL_SIZE[args.name], args.folder, bits=4)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(small / name, args.folder / name)


if __name__ == "__main__":
    main()
