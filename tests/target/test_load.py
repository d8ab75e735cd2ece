import gc
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from support.tiny import oracle_logits, random_tokens, write_checkpoint, write_tokenizer

from specdec import SpecdecError, generate, load_target

WIDE = {"hidden_size": 128, "intermediate_size": 256}


def quantise_with_mlx(source, folder, bits, group_size, choose=None):
    model, config = load_model(source)
    nn.quantize(model, group_size, bits, class_predicate=choose)
    shutil.copytree(source, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    config["quantization"] = {"group_size": group_size, "bits": bits}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def relative_error(actual, expected):
    return np.linalg.norm(np.array(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_quantised_mlx_checkpoints_load(tmp_path, path, bits, group_size):
    source, tokens = write_checkpoint(tmp_path / "a", **WIDE), random_tokens(20)
    folder = quantise_with_mlx(source, tmp_path / "b", bits, group_size)
    logits = load_target(folder, kernels=path).logits(tokens)
    assert relative_error(logits, oracle_logits(folder, tokens)) < (0.05 if bits == 4 else 2e-3)


def test_a_checkpoint_that_mixes_formats_within_a_layer(tmp_path, path):
    def choose(name, module):
        return name.endswith(("v_proj", "up_proj")) and {"bits": 8, "group_size": 32}

    source, tokens = write_checkpoint(tmp_path / "a"), random_tokens(20)
    folder = quantise_with_mlx(source, tmp_path / "b", 8, 32, choose)
    logits = load_target(folder, kernels=path).logits(tokens)
    assert relative_error(logits, oracle_logits(folder, tokens)) < 2e-3


@pytest.mark.parametrize(("weights", "bits"), [("q4", 4), ("q8", 8)])
def test_quantising_on_load_equals_quantising_beforehand(tmp_path, path, weights, bits):
    source, tokens = write_checkpoint(tmp_path / "a", dtype=mx.bfloat16), random_tokens(20)
    stored = load_target(quantise_with_mlx(source, tmp_path / "b", bits, 64), kernels=path)
    on_load = load_target(source, weights=weights, kernels=path)
    np.testing.assert_array_equal(on_load.logits(tokens), stored.logits(tokens))


def test_a_quantised_checkpoint_can_be_expanded(tmp_path, path):
    source, tokens = write_checkpoint(tmp_path / "a"), random_tokens(20)
    folder = quantise_with_mlx(source, tmp_path / "b", 3, 64)
    logits = load_target(folder, weights="f32", kernels=path).logits(tokens)
    assert relative_error(logits, oracle_logits(folder, tokens)) < 1e-4


def test_the_original_weights_are_freed(tmp_path, path):
    folder = write_checkpoint(tmp_path, hidden_size=256, intermediate_size=1024)
    gc.collect()
    mx.clear_cache()
    before = mx.get_active_memory()
    target = load_target(folder, weights="q4", kernels=path)
    held = mx.get_active_memory() + mx.get_cache_memory() - before
    assert held < 1.1 * target.network.nbytes < (folder / "model.safetensors").stat().st_size / 5


def test_prompts_as_text_messages_and_ids(target):
    expected = target.tokenizer.encode("u:hi there a:")
    assert target.encode("hi there") == expected
    assert target.encode([{"role": "user", "content": "hi there"}]) == expected
    assert target.encode(np.array(expected)) == target.encode(mx.array(expected)) == expected


def test_text_is_taken_as_it_is_without_a_chat_template(tmp_path):
    write_tokenizer(write_checkpoint(tmp_path), chat_template=None)
    target = load_target(tmp_path)
    assert target.tokenizer.decode(target.encode("hi there")) == "hi there"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ([], "empty"),
        ("a" * 1024, "1,029 tokens"),
        ("a" * 10**6, "1,000,000 characters"),
        ([1, 64], "Token id 64"),
        ("a\udc80", "Unicode"),
        (["text"], "must be text"),
        (b"hi", "is bytes"),
        (None, "must be text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_prompts_are_refused(target, prompt, cause):
    with pytest.raises(SpecdecError, match=cause):
        target.encode(prompt)


def test_rope_settings_as_transformers_5_saves_them(tmp_path):
    rope, tokens = {"rope_type": "linear", "factor": 2.0}, random_tokens(30)
    old = write_checkpoint(tmp_path / "old", rope_theta=50.0, rope_scaling=rope)
    new = write_checkpoint(tmp_path / "new", rope_parameters=rope | {"rope_theta": 50.0})
    assert relative_error(load_target(new).logits(tokens), oracle_logits(old, tokens)) < 0.01


def test_end_tokens_join_the_config_and_the_tokenizer(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert load_target(tmp_path).end_tokens == {0, 7, 9}


def cut_weights(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def edit_config(**changes):
    def edit(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_weights, "model.safetensors is cut off"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickles"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer"),
        (edit_config(num_hidden_layers=3), "Missing"),
        (edit_config(rope_theta=None), "config.json"),
        (lambda f: (f / "generation_config.json").write_text("[1]"), "generation_config.json"),
        (edit_config(model_type="nonesuch"), "nonesuch"),
    ],
)
def test_a_damaged_checkpoint_gets_one_line(tmp_path, damage, cause):
    damage(write_checkpoint(tmp_path))
    with pytest.raises(SpecdecError, match=cause) as caught:
        load_target(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    edit_config(model_file="custom.py")(write_checkpoint(tmp_path))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SpecdecError, match=r"custom\.py"):
        load_target(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("weights", ["f32", "q4"])
def test_weights_that_give_nans_are_not_passed_off_as_an_answer(tmp_path, path, weights):
    file = str(write_checkpoint(tmp_path) / "model.safetensors")
    tensors = mx.load(file) | {"model.norm.weight": mx.full((64,), np.nan)}
    mx.eval(tensors)
    mx.save_safetensors(file, tensors)
    with pytest.raises(SpecdecError, match="not numbers"):
        generate(load_target(tmp_path, weights=weights, kernels=path), "hi")


def test_a_broken_transformers_is_not_blamed_on_the_config(llama, monkeypatch):
    def fail(name):
        raise ImportError("Could not import LlamaConfig") from ImportError("No module named 'x'")

    monkeypatch.setattr("specdec.checkpoints.architecture._config_class", fail)
    with pytest.raises(SpecdecError, match=r"^transformers is broken \(No module named 'x'\)"):
        load_target(llama)
