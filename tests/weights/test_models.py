"""Whole models in each format: on load, cached, and saved."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert
from support.architectures import ALL, GENERIC
from support.doubles import decode
from support.tiny import oracle_logits, random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter, SyntheticDrafter
from specdec import SpecdecError
from specdec.costs.store import cost_key
from specdec.loading import quantize as saving
from specdec.loading.quantize import quantize
from specdec.weights.formats.palette import Palette

PROMPT = random_tokens(20)
FORMATS = [
    "q3",
    "q6",
    "int8",
    "lut4",
    "lut6",
    "trellis3+down_proj:trellis4+layers.0.*.up_proj:bf16",
]


def logits(folder, **options):
    return np.array(specdec.load_target(folder, **options).logits(PROMPT))


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("weights", FORMATS)
def test_speculation_is_identical_and_the_paths_agree(llama, relative, native_path, weights):
    target = specdec.load_target(llama, weights=weights, kernels=native_path)
    plain = decode(target, PROMPT).tokens
    tree = specdec.FixedGate(3, nodes=9)
    assert decode(target, PROMPT, SyntheticDrafter(0.6), width=7).tokens == plain
    assert decode(target, PROMPT, ModelDrafter(relative), gate=tree).tokens == plain

    stock = specdec.load_target(llama, weights=weights, kernels="stock")
    assert distance(np.array(stock.logits(PROMPT)), np.array(target.logits(PROMPT))) < 0.08
    assert (target.expanded, stock.expanded) == (False, not weights.startswith("q"))
    assert ("expanded" in stock.describe()) == stock.expanded


@pytest.mark.parametrize("weights", ["lut4g8", "int8"])
def test_large_matrices_go_in_slices(llama, path, weights, monkeypatch, tmp_path):
    whole = logits(llama, weights=weights, kernels=path)
    monkeypatch.setattr("specdec.weights.format.MAX_AT_ONCE", 24 * 64)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert distance(logits(llama, weights=weights, kernels=path), whole) < 1e-3


def test_more_bits_come_closer(llama):
    exact = oracle_logits(llama, PROMPT)
    far = [distance(logits(llama, weights=name), exact) for name in ("int8", "lut6", "lut4", "q3")]
    assert far == sorted(far)
    assert far[0] < 0.08


def test_a_checkpoint_that_mixes_bits_by_layer(llama, tmp_path):
    def bits(path, module):
        return {"bits": (2, 3, 4, 5, 6, 8)[sum(path.encode()) % 6], "group_size": 32}

    convert(str(llama), str(tmp_path / "m"), quantize=True, q_group_size=32, quant_predicate=bits)
    assert distance(logits(tmp_path / "m"), oracle_logits(tmp_path / "m", PROMPT)) < 0.08


def test_an_exception_must_match_a_matrix(llama):
    with pytest.raises(SpecdecError, match=r"No matrix matches 'layers.10'"):
        specdec.load_target(llama, weights="q4+layers.10:q8")
    mixed = logits(llama, weights="q2+layers:f32+embed_tokens:f32+lm_head:stored")
    assert distance(mixed, oracle_logits(llama, PROMPT)) < 0.01


def test_slow_encodings_are_cached_and_checked(llama, tmp_path, monkeypatch, caplog):
    first, encode, calls = logits(llama, weights="lut4"), Palette.encode, []
    monkeypatch.setattr(Palette, "encode", lambda *given: calls.append(1) or encode(*given))
    file = next((tmp_path / "cache").rglob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    for _ in range(2):
        np.testing.assert_array_equal(logits(llama, weights="lut4"), first)
    assert (len(calls), caplog.text.count(str(file))) == (1, 1)


@pytest.mark.parametrize("weights", [*FORMATS, "bf16"])
def test_a_saved_model_is_the_one_made_on_load(llama, path, tmp_path, weights):
    quantize(str(llama), weights, tmp_path / "m", 2)
    expected = logits(llama, weights=weights, kernels=path)
    np.testing.assert_array_equal(logits(tmp_path / "m", kernels=path), expected)
    if weights.startswith("q"):
        assert distance(oracle_logits(tmp_path / "m", PROMPT), expected) < 0.08
    elif weights != "bf16":
        with pytest.raises(ValueError, match="parameters"):  # and never random weights
            oracle_logits(tmp_path / "m", PROMPT)


def test_every_tuned_family_is_saved_whole(family, tmp_path):
    quantize(str(family), "lut4+mlp:trellis4", tmp_path / "m", 2)
    expected = logits(family, weights="lut4+mlp:trellis4")
    np.testing.assert_array_equal(logits(tmp_path / "m"), expected)


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe", "gemma3_text"])
@pytest.mark.parametrize("weights", ["lut6", "int8", "trellis4"])
def test_the_generic_path_takes_the_formats(name, weights, tmp_path):
    source = write_checkpoint(tmp_path / "source", ALL[name])
    quantize(str(source), weights, tmp_path / "m", 2)
    native = logits(source, weights=weights)
    np.testing.assert_array_equal(logits(tmp_path / "m"), native)
    assert distance(logits(tmp_path / "m", kernels="stock"), native) < 0.15


def test_saving_resumes_and_repairs(llama, tmp_path, monkeypatch):
    folder, written, write = tmp_path / "m", [], saving.write_bytes

    def stop_once(file, data):
        written.extend([file.name[6:11]] * file.name.startswith("model"))
        if len(written) == 3:
            raise KeyboardInterrupt
        write(file, data)

    monkeypatch.setattr(saving, "write_bytes", stop_once)
    with pytest.raises(KeyboardInterrupt):
        quantize(str(llama), "lut4", folder, 2)
    with pytest.raises(SpecdecError, match="unfinished"):
        specdec.load_target(folder)
    with pytest.raises(SpecdecError, match="weights='lut4' there"):
        quantize(str(llama), "lut6", folder, 2)
    quantize(str(llama), "lut4", folder, 2)

    (file,) = folder.glob("model-00002-*")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(SpecdecError, match=f"{file.name} is missing or damaged"):
        specdec.load_target(folder)
    quantize(str(llama), "lut4", folder, 2)
    assert list(map(int, written)) == [1, 2, 3, 3, 4, 5, 2]
    np.testing.assert_array_equal(logits(folder), logits(llama, weights="lut4"))


def test_a_saved_model_is_never_half_used(llama, tmp_path):
    with pytest.raises(SpecdecError, match="holds other files"):
        quantize(str(llama), "q4", llama, 2)
    quantize(str(llama), "int8", tmp_path / "m", 2)
    for name, change, cause in [
        ("quantize.json", {"format_version": 2}, "newer specdec"),
        ("quantize.json", {"files": {}}, "no part of this model"),
        ("config.json", {"rms_norm_eps": 0.1}, "config.json is missing or damaged"),
        ("tokenizer_config.json", {"chat_template": ""}, "tokenizer_config.json is missing or"),
    ]:
        folder = shutil.copytree(tmp_path / "m", tmp_path / "copy", dirs_exist_ok=True)
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
        with pytest.raises(SpecdecError, match=cause):
            specdec.load_target(folder)


@pytest.mark.parametrize("kv_bits", [8, 4])
def test_a_quantised_cache_keeps_identity(family, native_path, kv_bits):
    target = specdec.load_target(family, kernels=native_path, kv_bits=kv_bits)
    plain = decode(target, PROMPT).tokens
    assert decode(target, PROMPT, SyntheticDrafter(0.6), width=7).tokens == plain
    tree = specdec.FixedGate(3, nodes=9)
    assert decode(target, PROMPT, ModelDrafter(family, "q4"), gate=tree).tokens == plain
    assert cost_key(target)["kv_bits"] == kv_bits


def test_a_quantised_cache_is_smaller_and_a_little_off(tmp_path, path):
    folder = write_checkpoint(tmp_path / "m", head_dim=64, dtype=mx.float16)
    sizes, found = [], []
    for kv_bits in (None, 8, 4):
        target = specdec.load_target(folder, kernels=path, kv_bits=kv_bits)
        target.forward([specdec.Rows(cache := target.new_cache(), PROMPT)])
        sizes.append(cache.nbytes)
        found.append(np.array(target.logits(PROMPT)))
    assert [16 * size / sizes[0] for size in sizes] == [16, 8.5, 4.5]
    assert 0 < 4 * distance(found[1], found[0]) < distance(found[2], found[0]) < 0.6


def test_kv_bits_that_cannot_be_had(llama, tmp_path):
    with pytest.raises(SpecdecError, match="8 or 4"):
        specdec.load_target(llama, kv_bits=3)
    with pytest.raises(SpecdecError, match="generic path"):
        specdec.load_target(write_checkpoint(tmp_path / "m", GENERIC["gpt2"]), kv_bits=8)
