import logging
import sys

import mlx.core as mx
import numpy as np
import pytest
from support.architectures import TUNED
from support.doubles import decode, trace
from support.folded import write_folded
from support.tiny import random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter, SparseDrafter
from specdec import FixedGate
from specdec.checks import metal as metal_check
from specdec.kernels import Matrix, available_kernels, select, select_kernels
from specdec.kernels.metal import MetalKernels, kernels, trial
from specdec.weights import Converter


@pytest.mark.parametrize(
    "dtype", [mx.float32, pytest.param(mx.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_the_self_test_passes(metal, dtype):
    assert list(metal_check.faults(dtype)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [(">> 24", ">> 25", "trellis product"), ("end - WINDOW", "end - WINDOW - 1", "attention")],
)
def test_the_self_test_finds_a_planted_fault(emulator, monkeypatch, old, new, fault):
    read = kernels.Path.read_text
    monkeypatch.setattr(kernels.Path, "read_text", lambda *a, **k: read(*a, **k).replace(old, new))
    assert fault in next(metal_check.faults(mx.float32))


@pytest.mark.parametrize("name", ["lut4", "lut6", "trellis3"])
def test_a_packed_product_is_that_of_the_decoded_weights(metal, name):
    random = np.random.default_rng(0)
    weight, x = (mx.array(random.normal(size=(n, 128)), mx.float32) for n in (37, 3))
    matrix = Converter(name, caches=False).convert(
        Matrix(weight, bias=weight[:, 0]), path="0.mlp.up"
    )
    projection, dense = MetalKernels().projection([matrix]), np.array(matrix.dense())
    np.testing.assert_allclose(
        projection(x), np.array(x) @ dense.T + np.array(matrix.bias), atol=1e-3
    )
    np.testing.assert_allclose(projection.lookup(mx.array([36, 2])), dense[[36, 2]], atol=1e-6)
    assert projection.nbytes < dense.nbytes / 3


@pytest.mark.slow
def test_mlx_buns_checkpoint_stays_packed(metal, tmp_path):
    folder, tokens = write_folded(tmp_path / "folded"), random_tokens(3)
    ours, stock = (specdec.load_target(folder, kernels=name) for name in ("metal", "stock"))
    np.testing.assert_allclose(ours.logits(tokens), stock.logits(tokens), atol=1e-3)
    assert not ours.expanded and ours.network.nbytes < stock.network.nbytes / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "weights"), [("sliding llama", "lut4"), ("gemma4", "f32"), ("qwen3_5", "f32")]
)
def test_with_exact_a_tree_gives_plain_decodings_bits(
    metal, tmp_path, monkeypatch, family, weights
):
    monkeypatch.setattr("specdec.target.exact.WIDTHS", (8, 8))  # each count is compiled apart
    folder = write_checkpoint(tmp_path, TUNED[family])
    ours = specdec.load_target(folder, weights=weights, kernels="metal", exact=True)
    stock, prompt = specdec.load_target(folder, weights=weights, kernels="stock"), random_tokens(8)
    assert (ours.exact, ours.takes_trees, ours.expanded) == (True, True, False)
    np.testing.assert_allclose(ours.logits(prompt), stock.logits(prompt), atol=2e-3)
    options = {"max_tokens": 8, "logprobs": 2}
    tree = decode(ours, prompt, ModelDrafter(stock), gate=FixedGate(3, nodes=7), **options)
    assert tree.logprobs == decode(ours, prompt, **options).logprobs
    assert any(round.rows > round.drafted + 1 for round in tree.rounds)


@pytest.mark.slow
def test_a_view_hides_keys_from_our_attention_too(metal, llama):
    runs, prompt = [], random_tokens(140)
    for name in ("metal", "stock"):
        target = specdec.load_target(llama, weights="f32", kernels=name)
        runs.append(decode(target, prompt, SparseDrafter(96), width=3, max_tokens=8))
    assert runs[0].tokens == runs[1].tokens
    assert trace(runs[0]) == trace(runs[1])
    assert any(round.accepted < round.drafted for round in runs[0].rounds)


@pytest.mark.parametrize(
    ("child", "chip", "cause"),
    [
        ("raise SystemExit('a product is off')", "applegpu_g15s", "failed (a product is off)"),
        ("import os; os.abort()", "applegpu_g15s", "exit status -6"),
        ("import time; time.sleep(60)", "air64_v27", "took over 1 s"),
        ("pass", "applegpu_g17g", "off on the M5"),
        ("pass", "applegpu_g16s", None),
    ],
)
def test_it_falls_back_unless_the_self_test_passes(monkeypatch, caplog, child, chip, cause):
    monkeypatch.setattr(trial, "COMMAND", [sys.executable, "-S", "-c", child])
    monkeypatch.setattr(trial, "SECONDS", 1 if "sleep" in child else 60)
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": chip})
    monkeypatch.setattr(select, "metal_fault", trial.metal_fault.__wrapped__)
    monkeypatch.setattr(select, "available_kernels", lambda: [*available_kernels(), "metal"])
    monkeypatch.setattr(logging.getLogger("specdec"), "propagate", True)
    assert select_kernels("metal").name == ("stock" if cause else "metal")
    assert cause in caplog.text if cause else not caplog.text
