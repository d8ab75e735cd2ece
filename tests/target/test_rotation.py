import mlx.core as mx
import numpy as np
import pytest
from support.architectures import ALL
from support.doubles import decode
from support.tiny import LLAMA, oracle_logits, random_tokens, write_checkpoint

import specdec
from drafters import MtpDrafter
from specdec import Rows, SpecdecError, load_target
from specdec.loading.quantize import quantize

CONFIGS = {name: ALL[name] for name in ("qwen2", "qwen3_5", "phi3", "granitemoe", "qwen3_moe")}
CONFIGS["tied, of an odd size"] = LLAMA | {"tie_word_embeddings": True, "hidden_size": 96}
CONFIGS["biased"] = LLAMA | {"attention_bias": True, "mlp_bias": True}
TOKENS = random_tokens(20)


def rotated(source, folder, weights="f32"):
    quantize(str(source), weights, folder, rotate=True)
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_the_model_and_all_that_a_drafter_sees_are_unchanged(tmp_path, path, name):
    source = write_checkpoint(tmp_path / "source", CONFIGS[name])
    folder, taps = rotated(source, tmp_path / "rotated"), [-1, 0, "final"]
    np.testing.assert_allclose(
        oracle_logits(folder, TOKENS), oracle_logits(source, TOKENS), atol=2e-3
    )

    def seen(folder):
        target = load_target(folder, weights="f32", kernels=path)
        rows = Rows(target.new_cache(), TOKENS, embeddings=target.embed(TOKENS))
        (output,), head = target.forward([rows], taps), target.network.head
        return [
            output.logits,
            *output.taps.values(),
            head(output.taps["final"]),
            head.lookup(mx.arange(9)),
        ]

    for ours, theirs in zip(seen(folder), seen(source), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-3)
    (folder / "rotation.safetensors").rename(tmp_path / "basis")
    assert not np.allclose(stored_embedding(folder), stored_embedding(source), atol=0.1)


def stored_embedding(folder):
    files = folder.glob("model*.safetensors")
    return next(w for f in files for k, w in mx.load(str(f)).items() if "embed_tokens" in k)


def test_a_drafter_of_the_original_drafts_the_same(llama, tmp_path):
    original, prompts = (
        load_target(llama, weights="f32"),
        [random_tokens(4, seed=i) for i in range(5)],
    )
    options = {"max_tokens": 14, "epochs": 30, "learning_rate": 0.02, "evaluations": 1}
    specdec.train(MtpDrafter(), original, prompts, tmp_path / "mtp", vocabulary=48, **options)
    turned = load_target(rotated(llama, tmp_path / "rotated"), weights="f32")
    before, after = (
        [r.accepted for p in prompts for r in decode(own, p, MtpDrafter(tmp_path / "mtp")).rounds]
        for own in (original, turned)
    )
    assert after == before and sum(before) > 10


def test_it_is_calibrated_in_the_new_basis_and_stays_rotated_when_converted(cli, llama, tmp_path):
    words = ["target.weights=q8-calibrated", "quantize.rotate=true", "output_dir=a"]
    assert cli("quantize", f"target.path={llama}", *words, defaults=False).status == 0
    quantize("a", "f32", tmp_path / "b")
    original, converted = load_target(llama), load_target("b")
    np.testing.assert_allclose(converted.logits(TOKENS), original.logits(TOKENS), atol=0.4)
    np.testing.assert_allclose(converted.embed(TOKENS), original.embed(TOKENS), atol=0.02)
    with pytest.raises(SpecdecError, match="rotated already"):
        rotated("b", tmp_path / "c")


@pytest.mark.parametrize("name", ["gemma3_text", "olmo2"])
def test_a_model_with_other_norms_is_refused(tmp_path, name):
    with pytest.raises(SpecdecError, match="cannot be rotated"):
        rotated(write_checkpoint(tmp_path / "source", ALL[name]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("basis", [mx.ones((64, 64)), mx.eye(32)])
def test_a_basis_that_is_no_rotation_is_refused(tmp_path, basis):
    file = write_checkpoint(tmp_path) / "rotation.safetensors"
    mx.save_safetensors(str(file), {"basis": basis, "gain": mx.ones(64)})
    with pytest.raises(SpecdecError, match="orthogonal"):
        load_target(tmp_path)
