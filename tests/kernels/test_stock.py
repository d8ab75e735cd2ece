"""What the stock path must do as mlx-lm does, since on a GPU it would cost time or memory."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model
from support.architectures import MORE_TUNED, QWEN3_5_TEXT, TUNED
from support.doubles import decode, spy_on_passes
from support.tiny import LLAMA, random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter, SyntheticDrafter
from specdec import CostGate, CostTable
from specdec.costs.timers import DraftTimer, VerifyTimer
from specdec.kernels import Matrix
from specdec.kernels.stock.cudnn import unfused_attention
from specdec.kernels.stock.linear import StockLinear
from specdec.target.network import GPU_PREFILL_CHUNK

THRASHING = "MLX_ENABLE_CACHE_THRASHING_CHECK"
MOE = MORE_TUNED["qwen3_moe"]


def quantise(folder, *how, **options):
    model, config = quantize_model(*load_model(folder), *how, **options)
    mx.eval(tensors := dict(tree_flatten(model.parameters())))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it makes the CPU pass for a GPU")
def test_a_step_launches_no_more_kernels_than_mlx_lms(tmp_path):
    eight = {"num_hidden_layers": 8}
    hybrid = QWEN3_5_TEXT | eight | {"linear_key_head_dim": 32, "full_attention_interval": 4}
    configs = {name: TUNED.get(name, LLAMA) | eight for name in ("llama", "qwen2", "qwen3")}
    configs |= {"qwen3_5": TUNED["qwen3_5"] | {"text_config": hybrid}, "gemma4": TUNED["gemma4"]}
    folders = [write_checkpoint(tmp_path / n, c, dtype=mx.bfloat16) for n, c in configs.items()]
    for folder in folders:
        quantise(folder, 32, 4)
    script = Path(__file__).parents[1] / "support/count_launches.py"
    done = subprocess.run([sys.executable, script, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for family, counts in json.loads(done.stdout).items():
        ours, theirs = (sum(counts[side].values()) for side in ("ours", "mlx-lm"))
        print(family, ours, theirs)
        assert 60 < ours <= theirs, (family, counts)


def test_freed_buffers_are_released_after_each_chunk_and_every_256_tokens(llama, monkeypatch):
    target, releases = specdec.load_target(llama, kernels="stock"), []
    drafter = ModelDrafter(target, prompt_tokens=8)
    drafter.attach(target)  # loading releases them too
    monkeypatch.setattr(mx, "clear_cache", lambda: releases.append(1))
    decode(target, random_tokens(505), drafter, max_tokens=30)
    assert len(releases) == 2 + 1


def test_experts_hear_that_their_rows_are_sorted(tmp_path, monkeypatch):
    quantise(folder := write_checkpoint(tmp_path, MOE), 32, 4)
    target, gather, flags = specdec.load_target(folder, kernels="stock"), mx.gather_qmm, set()
    monkeypatch.setattr(
        mx, "gather_qmm", lambda *a, **k: flags.add(k["sorted_indices"]) or gather(*a, **k)
    )
    for rows, is_sorted in [(2, False), (60, True)]:
        flags.clear()
        target.logits(random_tokens(rows))
        assert flags == {is_sorted}


@pytest.mark.parametrize("weights", ["stored", "f32"])
def test_nvfp4_experts_keep_their_global_scales(tmp_path, weights):
    folder, tokens = write_checkpoint(tmp_path, MOE), random_tokens(5)
    model = load_model(folder)[0]
    mx.eval(model.parameters())
    coded = dict(quantise(folder, 16, 4, "nvfp4", global_scale=True).named_modules())
    for path, module in model.named_modules():  # the same numbers, as MLX itself decodes them
        if "scales" in (own := coded[path]):
            how = {"group_size": own.group_size, "bits": own.bits, "mode": own.mode}
            expand = partial(mx.dequantize, **how, dtype=mx.float32)
            if own.get("global_scale") is None:
                module.weight = expand(own.weight, own.scales, own.get("biases"))
            else:
                each = zip(own.weight, own.scales, own.global_scale, strict=True)
                module.weight = mx.stack([expand(w, s, global_scale=g) for w, s, g in each])
    found = specdec.load_target(folder, weights=weights, kernels="stock").logits(tokens)
    np.testing.assert_allclose(found, model(mx.array([tokens]))[0], atol=0.25)


@pytest.mark.parametrize(("given", "found"), [({}, "0"), ({THRASHING: "1"}, "1")])
def test_many_cudnn_plans_are_no_error_unless_that_is_asked_for(given, found):
    read = f"mx.config.get('{THRASHING}', 1)"  # as MLX does on CUDA, before specdec is imported
    code = f"import mlx.core as mx; {read}; import specdec.kernels; print({read})"
    others = {name: value for name, value in os.environ.items() if name != THRASHING}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=others | given, text=True).strip()
        == found
    )


def test_on_cuda_no_draft_reaches_the_attention_that_cudnn_would_plan(llama, monkeypatch):
    target, prompt = specdec.load_target(llama, kernels="stock"), random_tokens(300)
    expected, fused_rows = decode(target, prompt).tokens, set()
    attend = mx.fast.scaled_dot_product_attention

    def attending(queries, *held, **options):
        fused_rows.add(queries.shape[2])
        return attend(queries, *held, **options)

    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attending)
    assert decode(target, prompt, SyntheticDrafter(0.7)).tokens == expected
    assert decode(target, prompt).tokens == expected
    assert fused_rows == {1, 256}


@pytest.mark.parametrize(("rows", "taken"), [(1, 1), (3, 3), (4, 8), (7, 8), (8, 8), (9, 9)])
def test_on_cuda_a_quantised_product_of_nearly_a_tile_is_padded_to_one(rows, taken, monkeypatch):
    weight, scales, biases = mx.quantize(mx.random.normal((64, 128), key=mx.random.key(0)))
    linear = StockLinear(Matrix(weight, scales, biases, bits=4, group_size=64))
    x, multiply, counts = mx.random.normal((rows, 128)), mx.quantized_matmul, []
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        mx, "quantized_matmul", lambda x, *a, **k: counts.append(len(x)) or multiply(x, *a, **k)
    )
    expected = np.asarray(x) @ np.asarray(mx.dequantize(weight, scales, biases)).T
    np.testing.assert_allclose(linear(x), expected, atol=0.05)
    assert counts == [taken]


@pytest.mark.parametrize("mask", ["none", "causal", "tree", "by head"])
def test_unfused_attention_equals_mlxs_own(mask):
    random = np.random.default_rng(0)
    shapes = (1, 6, 5, 16), (1, 2, 11, 16), (1, 2, 11, 16)
    arrays = [mx.array(random.normal(size=shape), mx.float32) for shape in shapes]
    seen = mx.array(random.random((1, 6, 5, 11)) < 0.5) | (mx.arange(11) == 0)
    given = {"none": None, "causal": "causal", "tree": seen[0, 0], "by head": seen}[mask]
    expected = mx.fast.scaled_dot_product_attention(*arrays, scale=0.3, mask=given)
    np.testing.assert_allclose(unfused_attention(*arrays, 0.3, given), expected, atol=1e-5)


@pytest.mark.parametrize("weights", ["q8", "int8"])
def test_on_cuda_the_quantised_products_that_mlx_fails_at_are_not_asked_for(
    llama, monkeypatch, weights
):
    """Those are with a cache, with a single group in a row, and with scales that are a view."""
    target = specdec.load_target(llama, weights=weights, kernels="stock", kv_bits=8)
    tokens, multiply, all_scales = random_tokens(20), mx.quantized_matmul, []
    expected = target.logits(tokens)

    def multiplying(x, codes, scales, *rest, **options):
        all_scales.append(scales)
        return multiply(x, codes, scales, *rest, **options)

    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mx, "quantized_matmul", multiplying)
    np.testing.assert_allclose(target.logits(tokens), expected, atol=0.02)
    assert {scales.shape for scales in all_scales} == {(64, 2)}  # the MLPs' last matrices
    assert all(np.array(scales, copy=False).flags.c_contiguous for scales in all_scales)


def test_a_gpu_takes_a_prompt_in_long_chunks_unless_prefixes_are_kept(llama, monkeypatch):
    target, prompt = specdec.load_target(llama, kernels="stock"), random_tokens(300)
    monkeypatch.setattr("specdec.target.model.GPU_PREFILL_CHUNK", GPU_PREFILL_CHUNK)
    monkeypatch.setattr(mx, "gpu", mx.default_device())
    passes = spy_on_passes(monkeypatch, target)
    target.logits(prompt)
    decode(target, prompt, max_tokens=1)
    decode(target, prompt, max_tokens=1, prefix_cache=specdec.PrefixCache(target, 2**20))
    assert passes == [[300], [300], [256], [44]]


def test_off_metal_a_recurrence_is_one_call_of_mlxs_own(tmp_path, monkeypatch):
    """mlx-lm would loop over the rows in Python, on CUDA too."""
    folder, tokens = write_checkpoint(tmp_path, TUNED["qwen3_5"]), random_tokens(9)
    target, recur, calls = (
        specdec.load_target(folder, kernels="stock"),
        mx.fast.gated_delta_update,
        [],
    )
    as_it_comes = target.logits(tokens)
    monkeypatch.setattr(
        mx.fast, "gated_delta_update", lambda q, *rest: calls.append(q.shape[1]) or recur(q, *rest)
    )
    for has_metal, expected in [(True, []), (False, [9, 9])]:
        monkeypatch.setattr(mx.metal, "is_available", lambda has_metal=has_metal: has_metal)
        np.testing.assert_allclose(target.logits(tokens), as_it_comes, atol=1e-3)
        assert calls == expected


@pytest.fixture
def waits(monkeypatch):
    """Gets "queue" for each `mx.async_eval`, and "wait" for each `mx.eval`."""
    calls = []
    for name, word in [("eval", "wait"), ("async_eval", "queue")]:
        run = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda *a, run=run, word=word: calls.append(word) or run(*a))
    return calls


def test_a_timers_plain_step_is_queued_ahead_as_a_live_one_is(target, waits):
    (timer := VerifyTimer(target)).plain_step(8)
    waits.clear()
    timer.plain_step(8)
    timed, chunks = list(waits), specdec.stream(target, [1], max_tokens=4, end_tokens=())
    next(chunks)
    waits.clear()
    next(chunks), next(chunks), next(chunks)
    assert timed == waits[: len(timed)] == ["queue", "queue", "wait", "queue", "wait", "wait"]


def test_a_timers_draft_waits_as_often_as_a_live_one(target, waits):
    costs = CostTable({}, {0: {1: 1.0, 32: 1.01}}, {"any": {0: {1: 1e-4, 8: 2e-4}}}, kind="written")
    (drafter := ModelDrafter(target)).attach(target)
    (timer := DraftTimer(target, drafter))(8, 3)
    waits.clear()
    timer(8, 3)
    timed = waits.count("wait") - 1  # which makes its inputs, off the clock
    chunks = specdec.stream(
        target, [1], drafter=drafter, gate=CostGate(3), costs=costs, end_tokens=()
    )
    next(chunks), next(chunks)
    waits.clear()
    assert next(chunks).round.drafted == 3
    assert waits.count("wait") - 1 == timed  # less the one for the target
