"""The exact mode, against a double of MLX's product that changes its order at given row counts."""

import bisect
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.architectures import GENERIC, TUNED
from support.doubles import decode
from support.tiny import LLAMA, random_tokens, write_checkpoint

import specdec
from drafters import SyntheticDrafter
from specdec import SpecdecError
from specdec.kernels import Matrix
from specdec.kernels.stock import exact, row_counts
from specdec.runs.baseline import plain_engine


def reorder(monkeypatch, limits):
    """From each of those row counts on, the inputs are dealt to one more accumulator."""

    def product(x, weight, scales, biases, group_size, bits, mode):
        calls.append(len(x))
        dense = mx.dequantize(
            weight, scales.astype(mx.float32), biases.astype(mx.float32), group_size, bits
        )
        terms = np.array(x.astype(mx.float32))[:, None] * np.array(dense)
        lanes = 1 + bisect.bisect_right(limits, len(x))
        sums = (terms[..., lane::lanes].cumsum(axis=-1)[..., -1] for lane in range(lanes))
        return mx.array(sum(sums)).astype(x.dtype)

    calls = []
    monkeypatch.setattr(mx, "quantized_matmul", product)
    return calls


def quantised(inputs, dtype):
    weight = mx.random.normal((48, inputs), key=mx.random.key(0)).astype(dtype)
    return Matrix(*mx.quantize(weight, 32, 4), 4, 32)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("inputs", [64, 96, 512])
def test_the_probe_finds_the_counts_at_which_the_order_changes(monkeypatch, inputs, dtype):
    reorder(monkeypatch, [2, 4, 17])
    found = row_counts.find_classes(quantised(inputs, dtype), dtype)
    wanted = [[1], [2, 3], list(range(4, 17)), list(range(17, 33))]
    assert all(own in wanted for own in found)  # it may miss a class whose errors cancel too
    assert len(found) >= 3


@pytest.mark.parametrize(
    ("limits", "padded"),
    [
        ([3, 17], [3, 3, 9, 16, 3]),
        ([], [1, 2, 9, 19]),
        ([3, *range(4, 33)], [9] * 6),
    ],
)
def test_rows_are_padded_or_cut_to_one_class(monkeypatch, limits, padded):
    calls, matrix = reorder(monkeypatch, limits), quantised(512, mx.float32)
    product, x = exact.ExactKernels().projection([matrix]), mx.random.normal((20, 512))
    whole = product(x)
    calls.clear()
    assert all(mx.array_equal(product(x[:n]), whole[:n]) for n in (1, 2, 9, 19))
    assert calls == padded


def test_the_classes_are_cached(monkeypatch):
    calls, matrix = reorder(monkeypatch, [3]), quantised(512, mx.float32)
    first = row_counts.alike_counts(matrix, mx.float32)
    calls.clear()
    row_counts._known.clear()
    assert (row_counts.alike_counts(matrix, mx.float32), calls) == (first, [])


def logprobs_agree(target):
    prompt, options = random_tokens(11), {"logprobs": 3, "max_tokens": 16}
    drafted = decode(target, prompt, SyntheticDrafter(0.7), **options)
    return drafted.logprobs == decode(target, prompt, **options).logprobs


SLOW = [pytest.mark.stock, pytest.mark.slow_on_stock]
OTHERS = [pytest.param(name, marks=SLOW) for name in ("sliding llama", "qwen3_5", "gemma4")]


@pytest.mark.parametrize("family", ["llama", *OTHERS])
def test_it_is_bit_identical_and_is_not_with_its_padding_off(family, tmp_path, monkeypatch):
    reorder(monkeypatch, [3, 17])
    folder = write_checkpoint(tmp_path, TUNED.get(family, LLAMA))
    target = specdec.load_target(folder, weights="q4", kernels="stock", exact=True)
    assert (target.exact, target.takes_trees, logprobs_agree(target)) == (True, False, True)
    with target.kernels.unpadded():
        assert not logprobs_agree(target)


@pytest.mark.cpu_only("with no padding, a GPU's own products already differ at 2 rows")
def test_it_is_not_claimed_if_its_self_check_fails(llama, tmp_path, monkeypatch):
    reorder(monkeypatch, [3])
    monkeypatch.setattr(exact, "alike_counts", lambda matrix, dtype: list(range(1, 33)))
    with pytest.raises(SpecdecError, match=r"3 rows .* differ from single steps"):
        specdec.load_target(llama, weights="q4", kernels="stock", exact=True)
    with pytest.raises(SpecdecError, match="generic path"):
        folder = write_checkpoint(tmp_path, GENERIC["olmo2"])
        specdec.load_target(folder, kernels="stock", exact=True)


def test_the_baseline_has_the_exact_tokens_at_the_unpadded_pace(llama, monkeypatch):
    calls = reorder(monkeypatch, [3, 17])
    target = specdec.load_target(llama, weights="q4", kernels="stock", exact=True)
    monkeypatch.setattr("specdec.engine.timing.perf_counter", lambda: float(sum(calls)))  # rows
    request = specdec.Request(random_tokens(3), 12, end_tokens=(), logprobs=1)
    (padded,), (baseline,) = (
        e.generate([request]) for e in (specdec.Engine(target), plain_engine(target, 1))
    )
    assert baseline.logprobs == padded.logprobs
    assert baseline.decode_seconds == pytest.approx(padded.decode_seconds / 3)


def test_a_run_has_its_own_cost_table(cli):
    words = ["target.kernels=stock", "target.weights=f32", "data.limit=1"]
    assert cli("run", *words, "target.exact=true", "output_dir=a").status == 0
    manifest = json.loads(Path("a/manifest.json").read_text())
    assert (manifest["exact"], manifest["kernels"]) == (True, "stock+exact")
    assert "kernels='stock+exact'" in cli("run", *words, "costs=a/costs.json", "output_dir=b").err
