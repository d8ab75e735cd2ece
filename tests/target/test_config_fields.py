"""A field that changes the maths is obeyed, as transformers obeys it, or refused by name."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.architectures import GEMMA4_TEXT, GENERIC, MORE_TUNED, QWEN3, TUNED
from support.config_cases import (
    ABSENT,
    BASE,
    CASES,
    FIXTURE,
    LINEAR,
    LONGROPE,
    ROWS,
    TOKENS,
    YARN,
    write_case,
)
from support.doubles import decode
from support.tiny import LLAMA

from drafters import SyntheticDrafter
from specdec import Rows, SpecdecError, load_target
from specdec.checkpoints.architecture import Architecture
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.costs.timers import VerifyTimer

EXPECTED = load_file(FIXTURE)
TUNED_BASES = (LLAMA, GEMMA4_TEXT, *TUNED.values(), *MORE_TUNED.values())
NOT_FUSED = ("llama relu", "qwen3 gelu in a window")


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(tmp_path, name):
    target = load_target(write_case(tmp_path, *CASES[name]), weights="f32", threads=1)
    assert target.network.tuned == (CASES[name][0] in TUNED_BASES and name not in NOT_FUSED)
    np.testing.assert_allclose(np.array(target.logits(TOKENS))[ROWS], EXPECTED[name], atol=1e-3)


@pytest.mark.parametrize("name", ["mistral window", "gemma2 window", "yarn", "llama longrope"])
def test_single_steps_on_stock_mlx_match_transformers(tmp_path, name):
    target = load_target(write_case(tmp_path, *CASES[name]), weights="f32", kernels="stock")
    cache = target.new_cache()
    target.prefill(cache, TOKENS[:14])
    steps = np.vstack([target.prefill(cache, [token], logits=1).logits for token in TOKENS[14:17]])
    np.testing.assert_allclose(steps[1:], EXPECTED[name][1:3], atol=1e-3)


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    folder = write_case(tmp_path_factory.mktemp("phi3"), *CASES["phi3 longrope in a window"])
    return load_target(folder, weights="f32", threads=1)


@pytest.mark.parametrize(("prompt_length", "wrong_from"), [(11, 0), (11, 2), (12, 5), (16, 1)])
def test_drafts_across_longropes_switch_change_no_token(longrope, prompt_length, wrong_from):
    tokens = TOKENS[:prompt_length]
    result = decode(longrope, tokens, SyntheticDrafter(wrong_from=wrong_from), 5, max_tokens=10)
    fresh = longrope.logits(tokens + result.tokens)[prompt_length - 1 : -1]
    assert result.tokens == fresh.argmax(axis=1).tolist()


def test_a_longrope_cache_rolls_back_and_forks_on_both_sides_of_the_switch(longrope):
    expected, cache = EXPECTED["phi3 longrope in a window"], longrope.new_cache()
    longrope.prefill(cache, TOKENS[:13])
    early = cache.fork()
    longrope.forward([Rows(cache, [TOKENS[13], 1])])
    longrope.forward([Rows(cache, [2, 3, 4])])
    cache.commit(1)
    for own in (cache.fork(), cache, early):
        (output,) = longrope.forward([Rows(own, TOKENS[own.length : 17], logits=2)], ["final"])
        np.testing.assert_allclose(output.logits, expected[1:3], atol=1e-3)
        assert len(output.taps["final"]) == own.pending
    assert VerifyTimer(longrope)(15, 3) > 0 < VerifyTimer(longrope)(30, 3)


def test_longrope_with_one_set_of_factors_keeps_the_tuned_path(tmp_path):
    rope = LONGROPE | {"long_factor": LONGROPE["short_factor"]}
    target = load_target(write_case(tmp_path, LLAMA, {"rope_scaling": rope}), weights="f32")
    assert target.network.tuned
    np.testing.assert_allclose(
        target.logits(TOKENS[:16])[15], EXPECTED["llama longrope"][1], atol=1e-3
    )


def test_a_scaling_block_that_is_added_to_a_newer_config_keeps_its_base():
    changes = {"rope_parameters": {"rope_type": "default"} | BASE, "rope_scaling": LINEAR}
    assert Architecture("model", LLAMA | changes).rope("full_attention") == LINEAR | BASE


@pytest.mark.parametrize(
    ("stated", "rope", "length"),
    [
        (64, YARN, 256),
        (256, YARN, 256),
        (300, YARN, 300),
        (64, LINEAR | {"rope_type": "dynamic"}, 64),
    ],
)
def test_the_context_follows_the_scaling(stated, rope, length):
    text = QWEN3 | {"max_position_embeddings": stated, "rope_scaling": rope}
    for config in (text, {"model_type": "llava", "text_config": text}):
        assert Architecture("model", config).context_length == length


@pytest.mark.parametrize(
    ("base", "field", "value"),
    [
        (LLAMA, "hidden_act", "mish"),
        (LLAMA, "partial_rotary_factor", 0.5),
        (LLAMA, "is_causal", False),
        (LLAMA, "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        (LLAMA | {"model_type": "mistral"}, "sliding_window", -1),
        (TUNED["qwen3_5"], "hidden_act", "relu"),
        (GEMMA4_TEXT, "hidden_activation", "relu"),
        (GEMMA4_TEXT, "use_bidirectional_attention", "all"),
        (MORE_TUNED["gemma3_text"], "final_logit_softcapping", 5.0),
        (MORE_TUNED["gemma3_text"], "layer_types", ["full_attention", "sliding_attention"]),
        (GENERIC["gpt2"], "scale_attn_by_inverse_layer_idx", True),
        (GENERIC["mamba"], "layer_norm_epsilon", 0.1),
        (MORE_TUNED["mixtral"], "hidden_act", "gelu"),
        (GENERIC["deepseek_v3"], "rope_interleave", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_obeyed_is_refused_by_name(tmp_path, base, field, value):
    with pytest.raises(SpecdecError, match=f"has {field}="):
        find_checkpoint(write_case(tmp_path, base, {field: value})).open_model()


def test_an_unknown_scaling_is_refused_where_mlx_lm_reads_none(tmp_path):
    write_case(tmp_path, GENERIC["gemma2"], {"rope_scaling": {"rope_type": "novel"}})
    with pytest.raises(SpecdecError, match="rope_type='novel'"):
        find_checkpoint(tmp_path).open_model()


def test_fields_for_training_and_images_change_nothing(tmp_path):
    base, changes = CASES["gemma4 defaults"]
    idle = {"attention_dropout": 0.5, "use_cache": False, "use_bidirectional_attention": "vision"}
    target = load_target(write_case(tmp_path, base, changes | idle), weights="f32", threads=1)
    np.testing.assert_allclose(
        target.logits(TOKENS)[-1], EXPECTED["gemma4 defaults"][-1], atol=1e-3
    )


def test_a_field_may_have_the_name_that_transformers_saves(tmp_path):
    base = MORE_TUNED["qwen3_moe"]
    renamed = {"num_experts": ABSENT, "num_local_experts": base["num_experts"]}
    folders = write_case(tmp_path / "a", base, {}), write_case(tmp_path / "b", base, renamed)
    np.testing.assert_array_equal(*(load_target(own).logits(TOKENS) for own in folders))
