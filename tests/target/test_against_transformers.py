"""Checkpoints that transformers itself builds and saves. Run with `pytest -m transformers`."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.architectures import GEMMA4_TEXT, MORE_TUNED, QWEN3, QWEN3_5_TEXT, TUNED
from support.config_cases import CASES, FIXTURE, logits_in_transformers, write_case
from support.tiny import LLAMA, random_tokens, write_tokenizer

from specdec import load_target

pytestmark = pytest.mark.transformers

QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
GEMMA = GEMMA4_TEXT | {"tie_word_embeddings": True}
CONFIGS = {
    "llama": LLAMA | {"rope_theta": 500.0},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": QWEN3,
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": QWEN3_5_TEXT,
        "vision_config": QWEN_VISION | {"out_hidden_size": 64},
    },
    "gemma4": {"model_type": "gemma4", "text_config": GEMMA, "vision_config": GEMMA_VISION},
    "gemma4 large": TUNED["gemma4 large"],
    **MORE_TUNED,
    "qwen3_moe, partly dense": MORE_TUNED["qwen3_moe"]
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gpt2": {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "vocab_size": 64},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(tmp_path, path, name):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    has_vision = "vision_config" in CONFIGS[name]
    auto = (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model, tokens = auto.from_config(config).eval(), random_tokens(40)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
        expected = model(input_ids=torch.tensor([tokens])).logits[0].numpy()
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    logits = load_target(tmp_path, weights="f32", kernels=path).logits(tokens)
    np.testing.assert_allclose(logits, expected, atol=2e-3)


@pytest.mark.parametrize("name", CASES)
def test_the_stored_logits_are_those_of_transformers(tmp_path, name):
    expected = logits_in_transformers(write_case(tmp_path, *CASES[name]))
    np.testing.assert_allclose(load_file(FIXTURE)[name], expected, atol=1e-4)
