"""Writes a SmolLM2 checkpoint as the 16-bit GGUF file that llama.cpp quantises from."""

import json
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.store.files import replacing


def write_gguf(model: str, path: Path) -> None:
    folder = find_checkpoint(model).folder
    config = json.loads((folder / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with replacing(path) as scratch:
        file = gguf.GGUFWriter(scratch, "llama")
        for add, key in [
            (file.add_block_count, "num_hidden_layers"),
            (file.add_context_length, "max_position_embeddings"),
            (file.add_embedding_length, "hidden_size"),
            (file.add_feed_forward_length, "intermediate_size"),
            (file.add_head_count, "num_attention_heads"),
            (file.add_head_count_kv, "num_key_value_heads"),
            (file.add_rope_freq_base, "rope_theta"),
            (file.add_layer_norm_rms_eps, "rms_norm_eps"),
        ]:
            add(config[key])
        file.add_rope_dimension_count(head_size)
        _add_tokens(file, folder)

        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        tensors: Any = mx.load(str(folder / "model.safetensors"))
        while tensors:
            name, tensor = tensors.popitem()
            values = np.array(tensor.astype(mx.float16 if tensor.ndim == 2 else mx.float32))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # Its RoPE pairs neighbours, where the checkpoint's pairs a head's two halves.
                order = np.arange(len(values)).reshape(-1, 2, head_size // 2).swapaxes(1, 2)
                values = values[order.ravel()]
            file.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), values)
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()
        file.close()


def _add_tokens(file: Any, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    by_id = {i: text for text, i in tokenizer["model"]["vocab"].items()}
    kinds = {token["id"]: gguf.TokenType.CONTROL for token in tokenizer["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list([by_id[i] for i in range(len(by_id))])
    file.add_token_types([kinds.get(i, gguf.TokenType.NORMAL) for i in range(len(by_id))])
    file.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file)
