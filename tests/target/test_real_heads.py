"""Tiny models with the heads of real ones, since a GPU's fused kernels take no others.

Attention needs heads of 64 or more. DeltaNet needs keys in multiples of 32 on Metal, and heads of
128 on CUDA. On a CPU, these cases only show that they are sound.
"""

import mlx.core as mx
import numpy as np
import pytest
from support.architectures import GEMMA4_TEXT, QWEN3, QWEN3_5_TEXT
from support.rollback import check_rollback
from support.tiny import LLAMA, oracle_logits, random_tokens, write_checkpoint

from specdec import Rows, load_target

DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 2}
CONFIGS = {
    "llama": LLAMA | {"head_dim": 64},
    "qwen3": QWEN3 | {"head_dim": 128},
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": QWEN3_5_TEXT | DELTA_NET | {"head_dim": 256},
    },
    "gemma4": GEMMA4_TEXT | {"head_dim": 256, "global_head_dim": 512},
}
TREE, PATH = [-1, 0, 0, 2, 1, 3], [0, 2, 3, 5]


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("heads"), CONFIGS[request.param])


def in_every_kind_of_pass(target, tokens):
    """A prompt, a step, a short chain and a tree: each takes another kernel on a GPU."""
    cache, (*prompt, step, first, second), path = target.new_cache(), tokens[:-4], tokens[-4:]
    parts = prompt, [step], [first, second]
    logits = [target.prefill(cache, part, logits=len(part)).logits for part in parts]
    nodes = [path[PATH.index(row)] if row in PATH else 1 for row in range(len(TREE))]
    logits.append(target.forward([Rows(cache, nodes, parents=TREE)])[0].logits[mx.array(PATH)])
    return np.array(mx.concatenate(logits).astype(mx.float32))


def test_every_kind_of_pass_matches_mlx_lm_on_the_cpu(folder):
    tokens = random_tokens(24)
    with mx.stream(mx.cpu):
        expected = oracle_logits(folder, tokens)
    found = in_every_kind_of_pass(load_target(folder, kernels="stock"), tokens)
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_state_after_rollback_equals_a_fresh_run(folder):
    check_rollback(load_target(folder, kernels="stock"), 9, 2, atol=0.02)


def test_a_long_prompt_in_16_bits_which_cudnn_needs(tmp_path):
    folder, tokens = (
        write_checkpoint(tmp_path, CONFIGS["qwen3"], dtype=mx.float16),
        random_tokens(270),
    )
    found = in_every_kind_of_pass(load_target(folder, kernels="stock"), tokens)
    expected = load_target(folder, weights="f32", kernels="stock").logits(tokens)
    np.testing.assert_allclose(found, expected, atol=0.1)
