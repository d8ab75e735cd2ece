import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from support.architectures import ALL
from support.tiny import oracle_model, random_tokens, write_checkpoint

from specdec import SpecdecError, load_target


def write_adapter(base, folder, kind="lora"):
    model, settings = oracle_model(base), {"rank": 4, "scale": 2.0, "dropout": 0.1}
    linear_to_lora_layers(model, 1, settings, use_dora=kind == "dora")
    rng = np.random.default_rng(0)
    weights = {
        name: mx.array(rng.normal(0, 0.1, value.shape), mx.float32)
        for name, value in tree_flatten(model.parameters())
        if "lora_" in name
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen2", "lora"), ("qwen3", "dora"), ("qwen3_5", "lora"), ("mixtral", "lora")],
)
def test_an_adapter_gives_mlx_lms_logits(tmp_path, path, name, kind):
    base, tokens = write_checkpoint(tmp_path / "base", ALL[name]), random_tokens(12)
    adapter = write_adapter(base, tmp_path / "adapter", kind)
    expected = load_adapters(oracle_model(base), adapter).eval()(mx.array([tokens]))[0]
    plain, adapted = (
        load_target(base, weights="f32", kernels=path, adapter=a) for a in (None, adapter)
    )
    np.testing.assert_allclose(adapted.logits(tokens), expected, atol=2e-3)
    assert mx.abs(plain.logits(tokens) - expected).max() > 0.1
    assert adapted.revision != plain.revision


def test_an_adapter_for_another_model_is_refused(tmp_path, llama):
    adapter = write_adapter(write_checkpoint(tmp_path / "other", hidden_size=32), tmp_path / "a")
    with pytest.raises(SpecdecError, match="trained for this model"):
        load_target(llama, adapter=adapter)
