import json
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.architectures import GENERIC
from support.tiny import LLAMA, random_weights, write_checkpoint

from specdec import SpecdecError, load_target
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.checkpoints.weight_files import INDEX
from specdec.loading.quantize import quantize

RIGHT, STALE = random_weights(LLAMA, 0), random_weights(LLAMA, 1)
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
WHOLE = "model.safetensors"


@pytest.fixture
def folder(llama, tmp_path):
    """All of a checkpoint but its weights."""
    return shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns(WHOLE))


def save(folder, tensors, files):
    """Deals the tensors out to the files, and returns the place of each."""
    places = {name: files[i % len(files)] for i, name in enumerate(tensors)}
    for file in files:
        mx.save_safetensors(
            str(folder / file), {n: t for n, t in tensors.items() if places[n] == file}
        )
    return places


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def loads(name, expected=RIGHT):
    loaded = dict(tree_flatten(find_checkpoint(name).open_model()[0].parameters()))
    return loaded.keys() == expected.keys() and all(
        mx.array_equal(loaded[key], expected[key]) for key in expected
    )


@pytest.mark.parametrize(
    ("listed", "stale"), [(SHARDS, [WHOLE]), ([WHOLE], SHARDS), (["part [1].safetensors"], [WHOLE])]
)
def test_the_index_decides_which_files_count(folder, listed, stale):
    write_index(folder, save(folder, RIGHT, listed))
    before = find_checkpoint(folder).digest
    save(folder, STALE, stale)
    (folder / "model-damaged.safetensors").write_text("cut")
    assert loads(folder) and find_checkpoint(folder).digest == before


def test_the_index_decides_between_two_copies_of_a_tensor(folder):
    places = save(folder, RIGHT, SHARDS)
    for file in SHARDS:
        both = {name: (RIGHT if places[name] == file else STALE)[name] for name in RIGHT}
        mx.save_safetensors(str(folder / file), both)
    write_index(folder, places)
    assert loads(folder)


def test_an_index_of_absent_files_does_not_count(folder):
    save(folder, RIGHT, [WHOLE])
    write_index(folder, dict.fromkeys(RIGHT, SHARDS[0]))
    assert loads(folder)


def test_two_saves_with_no_index_are_refused(folder):
    save(folder, RIGHT, SHARDS)
    save(folder, STALE, [WHOLE])
    with pytest.raises(SpecdecError, match=r"00002\.safetensors and model\.safetensors both hold"):
        loads(folder)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(folder, has_index):
    places = save(folder, RIGHT, SHARDS)
    if has_index:
        write_index(folder, places)
    (folder / SHARDS[1]).unlink()
    with pytest.raises(SpecdecError, match=f"{SHARDS[1]} is missing"):
        loads(folder)


@pytest.mark.parametrize("places", [None, [], {"a": 1}, {"a": "../b.safetensors"}, {"a": "b.bin"}])
def test_a_damaged_index_is_refused(folder, places):
    save(folder, RIGHT, [WHOLE])
    write_index(folder, places)
    with pytest.raises(SpecdecError, match="no usable weight_map"):
        loads(folder)


def test_any_folder_name_works(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "модель o ab", seed=1)  # which the name matches as a pattern
    shutil.copytree(llama, "модель [old] *?")
    assert loads("модель [old] *?")
    assert load_target("модель [old] *?", threads=1).encode("hi")


def test_a_head_that_mlx_lm_would_drop_is_refused(tmp_path):
    file = str(write_checkpoint(tmp_path, GENERIC["gpt2"]) / WHOLE)
    tensors = mx.load(file)
    mx.eval(tensors)
    mx.save_safetensors(file, tensors | {"lm_head.weight": tensors["transformer.wte.weight"]})
    find_checkpoint(tmp_path).open_model()
    mx.save_safetensors(file, tensors | {"lm_head.weight": mx.ones((64, 64))})
    with pytest.raises(SpecdecError, match="a head that is not its embedding"):
        find_checkpoint(tmp_path).open_model()


def test_a_routers_bias_that_mlx_lm_would_drop_is_refused(tmp_path):
    experts = {"moe_num_experts": 2, "moe_k": 1, "moe_intermediate_size": 32, "use_bias": False}
    write_checkpoint(tmp_path, model_type="ernie4_5_moe", rope_theta=1e4, **experts)
    bias = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
    save(tmp_path, {bias: mx.ones((1, 2))}, ["model-bias.safetensors"])
    with pytest.raises(SpecdecError, match=f"would drop {bias}"):
        find_checkpoint(tmp_path).open_model()


@pytest.mark.parametrize("index", ["right", "stale", "none"])
def test_a_download_follows_the_index(folder, mock_hub, index):
    needed = ["part [1].safetensors", SHARDS[1]] if index == "right" else [WHOLE]
    places = save(folder, RIGHT, needed)
    save(folder, STALE, [WHOLE if index == "right" else "consolidated.safetensors"])
    if index != "none":
        write_index(folder, places if index == "right" else dict.fromkeys(RIGHT, SHARDS[0]))

    mock_hub.publish(folder)
    assert loads("owner/model")
    assert mock_hub.downloaded("*.safetensors") == set(needed)
    (find_checkpoint("owner/model").folder / needed[0]).unlink()  # as if it was interrupted
    assert loads("owner/model")
    mock_hub.requests.clear()
    assert loads("owner/model") and not mock_hub.requests


def test_quantising_does_not_resume_on_edited_weights(folder, tmp_path):
    save(folder, RIGHT, [WHOLE])
    revision = find_checkpoint(folder).revision
    quantize(str(folder), "q8", tmp_path / "q8", threads=1)
    data = bytearray((folder / WHOLE).read_bytes())
    data[-2] ^= 1
    (folder / WHOLE).write_bytes(data)
    assert find_checkpoint(folder).revision == revision
    with pytest.raises(SpecdecError, match="digest"):
        quantize(str(folder), "q8", tmp_path / "q8", threads=1)
