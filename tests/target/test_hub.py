import json
import shutil
from pathlib import Path

import huggingface_hub
import mlx.core as mx
import numpy as np
import pytest
import yaml
from support.architectures import ALL
from support.tiny import write_checkpoint

import specdec
from specdec import SpecdecError, load_target

NAME = "owner/model"


@pytest.fixture
def published(llama, mock_hub, tmp_path):
    """A commit whose chat template is in a file of its own."""
    folder = Path(shutil.copytree(llama, tmp_path / "published"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(settings.pop("chat_template", "u:{{ messages }}"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    mock_hub.publish(folder)
    return folder


@pytest.mark.parametrize("absent", ["chat_template.jinja", "tokenizer.json", "model.safetensors"])
def test_what_another_program_left_out_is_fetched(published, mock_hub, absent):
    for file in published.iterdir():
        if file.name != absent:
            huggingface_hub.hf_hub_download(NAME, file.name)
    assert load_target(NAME).encode("Hi") == load_target(published).encode("Hi")
    mock_hub.requests.clear()
    load_target(NAME)
    assert not mock_hub.requests


def test_a_whole_copy_from_another_program_needs_no_network(published, monkeypatch):
    for file in published.iterdir():
        huggingface_hub.hf_hub_download(NAME, file.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_target(NAME).digest == load_target(published).digest


def test_refusals_name_their_cause(published, mock_hub):
    with pytest.raises(SpecdecError, match="has no revision v9"):
        load_target(NAME, revision="v9")
    with pytest.raises(SpecdecError, match="is a folder, which has no revisions"):
        load_target(published, revision="main")
    mock_hub.is_gated = True
    with pytest.raises(SpecdecError, match=r"is gated\. Accept its terms"):
        load_target(NAME)


def test_a_saved_config_reruns_its_commit(cli, llama, relative, mock_hub):
    def run(*words):
        done = cli("run", *words, defaults=False)
        assert done.status == 0, done.err
        folder = Path(words[-1].removeprefix("output_dir="))
        saved = yaml.safe_load((folder / "config.yaml").read_text())["target"]["revision"]
        return saved, specdec.load_runs(folder).runs.model_revision[0]

    old = mock_hub.publish(llama)
    first = f"target.path={NAME}", "drafter=none", "prompt=Hi", "max_tokens=2", "output_dir=a"
    assert run(*first) == (old, old)
    new = mock_hub.publish(relative)
    shutil.rmtree(mock_hub.cache)
    assert run("a/config.yaml", "output_dir=b") == (old, old)
    assert run("a/config.yaml", "target.revision=main", "output_dir=c") == (new, new)
    assert run("a/config.yaml", f"target.path={llama}", "output_dir=d")[0] is None


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe"])
def test_fused_experts_load_as_separate_ones_do(tmp_path, name):
    folder = write_checkpoint(tmp_path, ALL[name])
    expected = np.array(load_target(folder, weights="f32").logits([5, 6, 7]))
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    for gate in [key for key in tensors if key.endswith("switch_mlp.gate_proj.weight")]:
        block = gate.removesuffix(".switch_mlp.gate_proj.weight")
        parts = [tensors.pop(gate.replace("gate_", f"{x}_")) for x in ("gate", "up", "down")]
        tensors[f"{block}.experts.gate_up_proj"] = mx.concatenate(parts[:2], axis=1)
        tensors[f"{block}.experts.down_proj"] = parts[2]
    old, new = ("router.layer", "router") if name == "granitemoe" else ("block_sparse_moe", "mlp")
    renamed = {key.replace(old, new): x for key, x in tensors.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), renamed)
    np.testing.assert_array_equal(load_target(folder, weights="f32").logits([5, 6, 7]), expected)
