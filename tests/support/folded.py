"""A tiny checkpoint in mlx-bun's layout, and the same model as it was before mlx-bun saw it."""

import json

import mlx.core as mx
import numpy as np
from support.architectures import QWEN3_5_TEXT
from support.coded import decode_bun
from support.tiny import write_tokenizer

from experiments.benchmarks import full_size

HIDDEN = 1536  # its Hadamard matrix is not symmetric, and its rows can be cut into pairs of circles
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 64, "vocab_size": 64}
TEXT = QWEN3_5_TEXT | SIZES | {"num_hidden_layers": 3}
# A folded MTP head reads the final state without this gain. Only if all of it has one size does an
# unfolded head compute the very same.
GAIN = np.random.default_rng(0).choice([-2.0, 2.0], HIDDEN)
WRITERS = ("o_proj", "out_proj", "down_proj")


def write_folded(folder):
    full_size.write_model(folder, TEXT, GAIN.tolist(), mx.float32)
    write_tokenizer(folder)
    return folder


def write_dflash2(folder):
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "head_dim": 16}
    own = full_size.DFLASH2["dflash_config"] | {"mask_token_id": 63, "target_layer_ids": [0, 2]}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "dflash_config": own}
    full_size.write_dflash2(folder, full_size.DFLASH2 | SIZES | layers | heads, mx.float32)
    return folder


def sign(i, seed=42):
    a = ((seed ^ 0x9E3779B9) + (i + 1) * 0x9E3779B9) % 2**32
    b = (a ^ a >> 16) * 0x21F0AAAD % 2**32
    c = (b ^ b >> 15) * 0x735A2D97 % 2**32
    return -1.0 if (c ^ c >> 15) % 2 else 1.0


def expanded_tensors(folder, plan):
    tensors = {k: x for f in folder.glob("*.safetensors") for k, x in mx.load(str(f)).items()}
    for path in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        entry, words = plan.get(path, plan), tensors[f"{path}.weight"]
        scales, biases = tensors.pop(f"{path}.scales"), tensors.pop(f"{path}.biases", None)
        if trellis := entry.get("trellis"):
            weight = decode_bun(np.array(words), np.array(scales), entry["bits"], trellis["axis"])
        else:
            weight = mx.dequantize(words, scales, biases, 64, entry["bits"])
        tensors[f"{path}.weight"] = weight
    return {name: np.array(x) for name, x in tensors.items()}


def write_unfolded(folded, folder):
    """In floats, in the original basis, and with the final norms' gain."""
    config = json.loads((folded / "config.json").read_text())
    del config["quantization_config"]
    tensors = expanded_tensors(folded, config.pop("quantization"))
    signs = np.array([sign(i) for i in range(HIDDEN)], np.float32)
    basis = np.array(mx.hadamard_transform(mx.array(np.diag(signs))))
    for name, w in tensors.items():
        if name == "mtp.fc.weight":
            tensors[name] = np.hstack([basis @ half @ basis.T for half in np.hsplit(w, 2)])
        elif w.ndim == 2:
            tensors[name] = basis @ w if name.split(".")[-2] in WRITERS else w @ basis.T
    tensors["lm_head.weight"] /= GAIN
    tensors["model.language_model.norm.weight"] = tensors["mtp.norm.weight"] = GAIN - 1
    tensors["mtp.pre_fc_norm_hidden.weight"] = np.sign(GAIN) - 1

    folder.mkdir()
    arrays = {name: mx.array(w, mx.float32) for name, w in tensors.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder
