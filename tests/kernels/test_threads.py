"""Threads do not pile up, and a forked process is told that it cannot decode."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from support.doubles import decode

import specdec
from specdec.kernels import select_kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")


def count_threads():
    return len(os.listdir("/proc/self/task"))


def falls_to(most):
    """A thread leaves /proc a moment after it is joined."""
    deadline = time.monotonic() + 5
    while count_threads() > most and time.monotonic() < deadline:
        time.sleep(0.01)
    return count_threads() <= most


def test_python_threads_reuse_mlxs_threads(target):
    wanted, results = decode(target, [1, 2], max_tokens=3).tokens, []

    def work():
        results.append(decode(target, [1, 2], max_tokens=3).tokens)

    with ThreadPoolExecutor(1) as first:  # whose work makes all the shared streams
        first.submit(decode, target, [1, 2], max_tokens=3).result()
    before = count_threads()
    for _ in range(3):
        pair = [threading.Thread(target=work) for _ in range(2)]
        for call in threading.Thread.start, threading.Thread.join:
            for thread in pair:
                call(thread)
    assert results == [wanted] * 6
    assert falls_to(before + 2)


def test_loads_in_python_threads_leave_none_behind(llama, native_path):
    def load():
        thread = threading.Thread(
            target=lambda: names.append(specdec.load_target(llama, **options).name)
        )
        thread.start()
        thread.join()

    names, options = [], {"weights": "bf16", "kernels": native_path, "threads": 4}
    load()
    before = count_threads()
    load()
    assert len(names) == 2 and falls_to(before)


def test_a_pool_ends_with_its_last_user(native_path):
    kept = select_kernels(native_path, 6)
    mx.eval(kept.softmax(mx.ones((4, 4))))
    before = count_threads()
    for threads in 7, 8, 9, 1:
        mx.eval(select_kernels(native_path, threads).softmax(mx.ones((4, 4))))
    assert falls_to(before)
    assert select_kernels(native_path, 6) is kept


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused(llama, target):
    engine = specdec.Engine(target)
    engine.add(specdec.Request([1, 2]))
    calls = [
        engine.step,
        lambda: decode(target, [1, 2]),
        lambda: target.logits([1, 2]),
        lambda: target.embed([1]),
        lambda: specdec.load_target(llama),
        lambda: specdec.tune(target),
    ]
    wanted = decode(target, [1, 2], max_tokens=3).tokens
    if not (child := os.fork()):
        refused = 0
        try:
            signal.alarm(20)
            for call in calls:
                with pytest.raises(specdec.SpecdecError, match="spawn"):
                    call()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(calls)
    assert decode(target, [1, 2], max_tokens=3).tokens == wanted
