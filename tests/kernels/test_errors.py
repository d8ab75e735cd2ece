"""An error in a kernel reaches Python, and leaves the process as it was."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import specdec
from specdec.errors import SpecdecError
from specdec.kernels import Matrix, select_kernels
from specdec.target import Rows

SIZE = 16
BAD_ID = "Lookup: token id 99 is outside the vocabulary"


@pytest.fixture
def kernels(native_path):
    return select_kernels(native_path, threads=2)


@pytest.fixture
def table(kernels):
    return kernels.projection([Matrix(mx.eye(SIZE))])


def count_up(x, steps):
    for _ in range(steps):
        x = x + 1
    return x


def assert_whole(table):
    """Queues enough work that MLX has to wait for room, with both kinds of operation."""
    x = table.lookup(mx.full((64,), 3))
    for _ in range(100):
        x = table(x) + 1
    np.testing.assert_array_equal(x[0], np.eye(SIZE)[3] + 100)


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval])
def test_every_error_is_raised_once_and_none_stalls(table, evaluate):
    # The error meets MLX at every point of its cycle of ten tasks, with its queue short and full.
    for steps in range(300):
        x = count_up(table.lookup(mx.array([99])), steps % 97)
        with pytest.raises(RuntimeError, match=BAD_ID):
            evaluate(x)
            mx.eval(x)
        mx.synchronize()
    assert_whole(table)


def test_an_error_does_not_spoil_work_that_is_evaluated_beside_it(table):
    for _ in range(500):  # a race: the error must come while MLX is queueing
        good, bad = mx.ones(8) * 1, table.lookup(mx.array([99]))
        for _ in range(41):
            good, bad = -good, -bad  # in place, so one that ran twice would show
        with pytest.raises(RuntimeError, match=BAD_ID):
            mx.eval(good, -bad)
        assert good.tolist() == [-1] * 8


def test_an_error_under_async_eval_reaches_what_uses_the_result(table):
    for pause in [0, 0.01] * 10:
        rows = table.lookup(mx.array([99]))
        with pytest.raises(RuntimeError, match=BAD_ID):
            mx.async_eval(rows)
            time.sleep(pause)
            rows.argmax().item()
    assert_whole(table)


def test_a_long_chain_of_kernels_neither_stalls_nor_runs_far_ahead(native_path):
    project = select_kernels(native_path, threads=1).projection([Matrix(mx.eye(256))])
    x = mx.ones((64, 256))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for _ in range(2):
        x = x * 1  # three tasks, which shifts where every tenth falls
        for _ in range(150):
            x = project(x)
    mx.eval(x)
    assert mx.get_peak_memory() - before < 70 * x.nbytes  # MLX queues about 60 operations


def test_many_errors_in_one_evaluation_are_raised_as_one(table):
    with pytest.raises(RuntimeError, match=BAD_ID):
        mx.eval([table.lookup(mx.array([99])) for _ in range(200)])
    assert_whole(table)


def test_a_failed_result_is_nan(table):
    rows = table.lookup(mx.array([3, 99]))
    with pytest.raises(RuntimeError, match=BAD_ID):
        mx.eval(rows)
    assert mx.isnan(rows).all()


def test_an_error_stays_with_its_thread(table):
    def fail():
        with pytest.raises(RuntimeError, match=BAD_ID):
            mx.eval(count_up(table.lookup(mx.array([99])), 100))
        assert_whole(table)

    with ThreadPoolExecutor(1) as other:
        failing = other.submit(fail)
        assert_whole(table)
        failing.result()


@pytest.mark.parametrize("index", [-1, 2])
def test_an_expert_that_does_not_exist_raises(kernels, index):
    experts = kernels.experts(Matrix(mx.ones((2, SIZE, SIZE))))
    with pytest.raises(RuntimeError, match=f"no expert {index}"):
        mx.eval(experts(mx.ones((1, SIZE)), mx.array([index])))
    np.testing.assert_array_equal(experts(mx.ones((1, SIZE)), mx.array([1])), SIZE)


@pytest.mark.parametrize("weights", ["f32", "q4"])
def test_a_cache_outlives_a_pass_that_fails(llama, native_path, weights):
    target = specdec.load_target(llama, weights=weights, kernels=native_path)
    cache = target.new_cache()
    target.forward([Rows(cache, [1, 2])])
    cache.commit()
    (failed,) = target.forward([Rows(cache, mx.array([3, 10**6]))])
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        mx.eval(failed.logits)
    assert mx.isnan(failed.logits).all()
    cache.commit([])
    (output,) = target.forward([Rows(cache, [3])])
    np.testing.assert_array_equal(output.logits[-1], target.logits([1, 2, 3])[-1])


@pytest.mark.parametrize("token", [-1, 10**6, 2**32])
def test_embed_refuses_a_bad_id_at_once(target, token):
    for tokens in [1, token], np.array([1, token]):
        with pytest.raises(SpecdecError, match=f"Token id {token}"):
            target.embed(tokens)


def test_stock_gives_nan_for_a_bad_lazy_id():
    table = select_kernels("stock").projection([Matrix(mx.eye(SIZE))])
    rows = table.lookup(mx.array([3, -1, SIZE, 2**31 - 1]))
    np.testing.assert_array_equal(rows[0], np.eye(SIZE)[3])
    assert mx.isnan(rows[1:]).all()


SHORT_OF_MEMORY = """
import resource, sys
import mlx.core as mx, pytest
from specdec.kernels import select_kernels
from specdec.kernels.interface import Filters

kernels, filters = select_kernels(sys.argv[1], threads=2), Filters(1.0, 0, 1.0, 0.0)
logits = mx.contiguous(mx.zeros((2, 20_000_000)))
mx.eval(logits, kernels.softmax(mx.zeros((2, 8))))
with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 40_000_000, resource.RLIM_INFINITY))

for _ in range(20):  # each of the pool's threads asks for a row of working memory
    with pytest.raises(RuntimeError, match="Sample: out of memory"):
        mx.eval(kernels.sample(logits, [1, 2], filters))
with pytest.raises(MemoryError):  # no room for the result
    mx.eval(kernels.softmax(logits))
with pytest.raises(RuntimeError):  # no room for the threads' stacks
    select_kernels(sys.argv[1], threads=1000)
assert kernels.softmax(mx.zeros((2, 2))).tolist() == [[0.5, 0.5]] * 2
"""


@pytest.mark.skipif("san.so" in os.getenv("LD_PRELOAD", ""), reason="sanitizers need the memory")
def test_running_out_of_memory_raises_on_any_thread(native_path):
    subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY, native_path], check=True, timeout=100)
