"""Checkpoints load strictly, and each refusal names its cause."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support import drafter_cases as cases
from support.drafter_files import CLASSES, draft_along_the_text, load_case, write_drafter

import specdec
from drafters import DFlash2Drafter, DFlashDrafter, MtpDrafter
from specdec import SpecdecError

ONE_OF_EACH = ["mtp-qwen", "dflash", "dflash2", "dspark-deepspec", "eagle3-speculators"]


def refusal(drafter, target):
    with pytest.raises(SpecdecError) as caught:
        drafter.attach(target)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_each_missing_misshapen_or_extra_tensor_is_named(case, any_deep, tmp_path):
    kind, config, tensors, _ = cases.read_fixture(case)

    def refusal_of(changed):
        return refusal(CLASSES[kind](write_drafter(tmp_path, config, changed)), any_deep)

    optional = {"t2d", "embed_tokens.weight"} | (
        {"lm_head.weight"} - {"d2t" in tensors and "lm_head.weight"}
    )
    for name in tensors.keys() - optional:
        assert name in refusal_of({k: t for k, t in tensors.items() if k != name})
        assert name in refusal_of(tensors | {name: np.concatenate([tensors[name]] * 2)})
    assert "mtp.extra.weight" in refusal_of(tensors | {"mtp.extra.weight": np.ones(2, "f")})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, "made for another target.*hidden_size is 128, not 64"),
        ({"vocab_size": 151936}, "vocab_size is 151936"),
        ({"num_target_layers": 36}, "num_target_layers is 36, not 8"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [1, 8]}}, "no tap 8"),
        ({"dflash_config": {"mask_token_id": 64}}, "mask_token_id=64"),
        ({"dflash_config": {}}, "lacks 'mask_token_id'"),
        ({"dflash_config": {"mask_token_id": 3, "attention_sink_bias": True}}, "attention_sink"),
        ({"dflash_config": []}, "dflash_config"),
        ({"num_attention_heads": "4"}, "num_attention_heads=4"),
        ({"num_key_value_heads": 3}, "heads"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"rope_parameters": {"rope_type": "unheard-of"}}, "rope_type=unheard-of"),
        ({"architectures": ["DFlash2DraftModel"]}, "Use drafter=dflash2"),
        ({"architectures": ["Qwen3DSparkModel"]}, "Use drafter=dspark"),
        ({"specdec": {"format_version": 2}}, "newer specdec"),
        ({"specdec": {"target": "other", "embedding_sample": [1.0] * 32}}, "made for other"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, cause, any_deep, tmp_path):
    _, config, tensors, _ = cases.read_fixture("dflash")
    config["dflash_config"]["block_size"] = config["block_size"] = 6
    with pytest.raises(SpecdecError, match=cause):
        DFlashDrafter(write_drafter(tmp_path, config | changes, tensors)).attach(any_deep)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", b"\x80\x04pickle", "cut off or damaged"),
        ("config.json", b"{", "config.json"),
        ("config.json", b"[" * 100000, "config.json"),
        ("draft_vocab.json", b'{"ids": []}', "no list of token ids"),
        ("draft_vocab.json", b'{"ids": [1.5]}', "no list of token ids"),
        ("draft_vocab.json", b'{"ids": [1, 64]}', "ids outside"),
        ("draft_vocab.json", b'{"ids": [-1]}', "ids outside"),
    ],
    ids=range(7),
)
def test_damaged_files_are_named(file, content, cause, any_deep, tmp_path):
    drafter = load_case("dflash", tmp_path)
    (tmp_path / file).write_bytes(content)
    assert cause in refusal(drafter, any_deep)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_reads_the_same(encoding, any_deep, tmp_path):
    (tmp_path / "ids.json").write_text('{\r\n"ids": [5, 2, 5]\r\n}', encoding)
    drafter = load_case("dflash", tmp_path, draft_vocab=tmp_path / "ids.json")
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding)
    drafter.attach(any_deep)
    assert drafter.model.head.ids.tolist() == [2, 5]


def test_pickles_are_never_loaded(any_deep, tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x04")
    assert "pickles are never loaded" in refusal(DFlashDrafter(tmp_path), any_deep)
    assert "no safetensors" in refusal(DFlashDrafter(tmp_path / "pytorch_model.bin"), any_deep)


def test_a_target_with_no_drafter_says_how_to_get_one(any_deep):
    assert "specdec train" in refusal(MtpDrafter(), any_deep)
    assert "specdec train" in refusal(DFlash2Drafter(), any_deep)


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_files_that_mlx_quantised_load(bits, deep, tmp_path, monkeypatch):
    _, config, tensors, _ = cases.read_fixture("mtp-llama")
    packed, rounded = dict(tensors), dict(tensors)
    for name in [name for name, t in tensors.items() if t.ndim == 2]:
        parts = mx.quantize(mx.array(tensors[name]), 32, bits)
        names = [name.replace("weight", part) for part in ("weight", "scales", "biases")]
        packed |= dict(zip(names, parts, strict=True))
        rounded[name] = mx.dequantize(*parts, 32, bits)
    found, expected = (
        draft_along_the_text(
            MtpDrafter(write_drafter(tmp_path / name, config, t)), deep, monkeypatch
        )
        for name, t in [("packed", packed), ("rounded", rounded)]
    )
    assert np.abs(found["logits"] - expected["logits"])[:, 0].mean() < 0.05


def test_from_the_hub_only_the_heads_shard_is_fetched(any_deep, tmp_path, mock_hub):
    _, config, tensors, _ = cases.read_fixture("mtp-qwen")
    remote = tmp_path / "remote"
    write_drafter(remote, config, {"model.norm.weight": np.ones(2, "f")}, "model-1.safetensors")
    write_drafter(remote, None, tensors, "model-2.safetensors")
    places = dict.fromkeys(tensors, "model-2.safetensors") | {"model.norm": "model-1.safetensors"}
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    mock_hub.publish(remote)
    MtpDrafter("owner/model").attach(any_deep)
    assert mock_hub.downloaded("*.safetensors") == {"model-2.safetensors"}
    mock_hub.requests.clear()
    MtpDrafter("owner/model").attach(any_deep)
    assert not mock_hub.requests


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_a_bfloat16_target_decodes_with_it(case, deep_llama, path, tmp_path):
    target = specdec.load_target(deep_llama, weights="bf16", kernels=path)
    drafter, gate = load_case(case, tmp_path), specdec.FixedGate(3)
    options = {"max_tokens": 6, "end_tokens": [], "temperature": 0.7}
    result = specdec.generate(target, "hello there", drafter=drafter, gate=gate, **options)
    assert result.rounds[0].drafted == 3
    state = target.embed([1])
    assert drafter.model.head(state).dtype == state.dtype
