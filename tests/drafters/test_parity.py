"""A wrong tap or offset still gives the right text, so the logits are compared with oracles'."""

import json

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support import drafter_cases as cases
from support.architectures import QWEN3_5_TEXT
from support.drafter_files import CASES, CLASSES, draft_along_the_text, load_case, write_drafter
from support.tiny import LLAMA, write_checkpoint

import specdec
from drafters import MtpDrafter
from specdec.learned.head import head_rows


def assert_matches(found, expected):
    logprobs = [log_softmax(results["logits"], axis=-1) for results in (found, expected)]
    np.testing.assert_allclose(*logprobs, atol=2e-3)
    np.testing.assert_array_equal(found["tokens"], expected["tokens"])
    confidence = expected.get("confidence", softmax(expected["logits"], axis=-1).max(axis=-1))
    np.testing.assert_allclose(found["confidence"], confidence, atol=1e-3)


def test_every_kind_has_a_fixture():
    assert {cases.read_fixture(case)[0] for case in CASES} == set(CLASSES)


@pytest.mark.parametrize("case", CASES)
def test_drafts_equal_the_oracle_round_after_round(case, deep, tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.learned.cached.PREFILL_CHUNK", 4)
    found = draft_along_the_text(load_case(case, tmp_path), deep, monkeypatch)
    assert_matches(found, cases.read_fixture(case)[3])


@pytest.mark.parametrize("case", ["mtp-qwen", "dflash", "dspark-rnn", "eagle3-original"])
def test_a_draft_vocabulary_keeps_its_tokens_logits(case, deep, tmp_path, monkeypatch):
    ids = list(range(1, 64, 2))
    (tmp_path / "draft_vocab.json").write_text(json.dumps({"ids": ids[::-1]}))
    found = draft_along_the_text(load_case(case, tmp_path), deep, monkeypatch)
    first = cases.read_fixture(case)[3]["logits"][:, 0]
    np.testing.assert_allclose(found["logits"][:, 0, ids], first[:, ids], atol=2e-3)
    assert set(found["tokens"].ravel()) <= set(ids)


@pytest.mark.parametrize("case", ["mtp-qwen-experts", "dflash", "dspark-gated", "eagle3.1-qwen"])
def test_quantising_on_load_moves_the_logits_a_little(case, deep, tmp_path, monkeypatch):
    found = draft_along_the_text(load_case(case, tmp_path, weights="q8"), deep, monkeypatch)
    first = cases.read_fixture(case)[3]["logits"][:, 0]
    error = np.abs(found["logits"][:, 0][np.isfinite(first)] - first[np.isfinite(first)])
    assert 1e-3 < error.mean() < 0.1


@pytest.mark.parametrize(
    "change",
    [
        lambda rope: rope | {"partial_rotary_factor": 0.25, "rope_dim": 32},
        lambda rope: {"sliding_attention": rope, "full_attention": {"rope_theta": 7.0}},
    ],
)
def test_a_block_drafter_reads_rope_as_its_authors_do(change, any_deep, tmp_path, monkeypatch):
    _, config, tensors, expected = cases.read_fixture("dflash-scaled")
    config["rope_parameters"] = change(config["rope_parameters"])
    drafter = CLASSES["dflash"](write_drafter(tmp_path, config, tensors))
    assert_matches(draft_along_the_text(drafter, any_deep, monkeypatch), expected)


def test_a_draft_vocabulary_keeps_the_bias_of_the_targets_head(path, tmp_path):
    config = LLAMA | {"model_type": "phi", "partial_rotary_factor": 0.5}
    target = specdec.load_target(write_checkpoint(tmp_path, config), kernels=path)
    (output,) = target.forward([specdec.Rows(target.new_cache(), [1, 2])], ["final"])
    logits = target.kernels.projection([head_rows(target, [5, 9])])(output.taps["final"])
    np.testing.assert_allclose(np.array(logits), np.array(output.logits)[:, [5, 9]], atol=1e-4)


def plus_one(tensors):
    return {name: t + ("norm" in name) for name, t in tensors.items()}


def test_the_norm_convention_is_detected_and_can_be_overridden(any_deep, tmp_path, monkeypatch):
    _, config, tensors, expected = cases.read_fixture("mtp-qwen")
    shifted = write_drafter(tmp_path / "shifted", config, plus_one(tensors))
    assert_matches(draft_along_the_text(MtpDrafter(shifted), any_deep, monkeypatch), expected)
    forced = draft_along_the_text(MtpDrafter(shifted, norm_offset=True), any_deep, monkeypatch)
    assert np.abs(forced["logits"] - expected["logits"]).max() > 1
    plain = write_drafter(tmp_path / "plain", config, tensors)
    forced = draft_along_the_text(MtpDrafter(plain, norm_offset=False), any_deep, monkeypatch)
    assert np.abs(forced["logits"] - expected["logits"]).max() > 1


@pytest.mark.parametrize("place", ["shards", "mtp.safetensors", "mtp/weights.safetensors", "file"])
def test_a_qwen_head_is_found_with_its_target(place, tmp_path, monkeypatch):
    _, config, tensors, expected = cases.read_fixture("mtp-qwen")
    text = QWEN3_5_TEXT | config["text_config"] | {"tie_word_embeddings": False}
    text |= {key: value for key, value in QWEN3_5_TEXT.items() if key.startswith("linear")}
    text.pop("layer_types")
    folder = write_checkpoint(tmp_path / "qwen", {"model_type": "qwen3_5", "text_config": text})
    whole = mx.load(str(folder / "model.safetensors"))
    mx.eval(whole)
    whole |= {"model.language_model.embed_tokens.weight": cases.EMBEDDING}
    whole |= {"lm_head.weight": cases.HEAD}
    write_drafter(folder, None, whole | tensors if place == "shards" else whole)
    path = None
    if place == "file":  # with no config beside it, and no prefix
        path = tmp_path / "head.safetensors"
        bare = {name.removeprefix("mtp."): t for name, t in tensors.items()}
        write_drafter(tmp_path, None, bare, path.name)
    elif place != "shards":
        write_drafter(folder, None, tensors, place)
    target = specdec.load_target(folder, weights="f32")
    assert_matches(draft_along_the_text(MtpDrafter(path), target, monkeypatch), expected)


@pytest.mark.parametrize("layout", ["switch_mlp.{part}", "experts.{i}.{part}"])
def test_experts_load_in_their_other_layouts(layout, deep, tmp_path, monkeypatch):
    _, config, tensors, expected = cases.read_fixture("mtp-qwen-experts")
    mlp = "mtp.layers.0.mlp"
    gate, up = np.split(tensors.pop(f"{mlp}.experts.gate_up_proj"), 2, axis=1)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": tensors.pop(f"{mlp}.experts.down_proj")}
    for part, stacked in parts.items():
        for i, matrix in enumerate(stacked if "{i}" in layout else [stacked]):
            tensors[f"{mlp}.{layout.format(i=i, part=part)}.weight"] = matrix.copy()
    drafter = MtpDrafter(write_drafter(tmp_path, config, tensors))
    assert_matches(draft_along_the_text(drafter, deep, monkeypatch), expected)


def test_each_expert_keeps_its_own_palettes(deep, tmp_path, monkeypatch):
    _, config, tensors, _ = cases.read_fixture("mtp-qwen-experts")
    mlp, found = "mtp.layers.0.mlp", []
    gate, up = np.split(tensors.pop(f"{mlp}.experts.gate_up_proj"), 2, axis=1)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": tensors.pop(f"{mlp}.experts.down_proj")}
    stacked = {f"{mlp}.switch_mlp.{part}.weight": own.copy() for part, own in parts.items()}
    apart = {
        f"{mlp}.experts.{i}.{part}.weight": matrix.copy()
        for part, own in parts.items()
        for i, matrix in enumerate(own)
    }
    for name, experts in [("stacked", stacked), ("apart", apart)]:
        (tmp_path / name).mkdir()
        drafter = MtpDrafter(write_drafter(tmp_path / name, config, tensors | experts), "lut6")
        found.append(draft_along_the_text(drafter, deep, monkeypatch)["logits"])
    np.testing.assert_array_equal(*found)
