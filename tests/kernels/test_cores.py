import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from specdec.kernels import cores
from specdec.kernels.cores import taking_turn


def wanting(threads):
    return SimpleNamespace(native=bool(threads), threads=threads or 1)  # 0 stands for stock MLX


@pytest.mark.parametrize(
    ("platform", "first", "second", "waits"),
    [
        *[("linux", 4, 1, True), ("linux", 1, 4, True), ("linux", 3, 2, True)],
        *[("linux", 2, 2, False), ("linux", 1, 0, True), ("darwin", 0, 0, True)],
    ],
)
def test_jobs_wait_only_if_their_threads_do_not_fit(monkeypatch, platform, first, second, waits):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(cores, "usable_cpus", lambda: 4)
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform=platform))
    settled, order = threading.Event(), []
    monkeypatch.setattr(cores.log, "info", lambda message: settled.set())

    def other():
        with taking_turn(wanting(second)):
            order.append("second")
            settled.set()

    with ThreadPoolExecutor(1) as pool, taking_turn(wanting(first)), taking_turn(wanting(first)):
        pool.submit(other)
        assert settled.wait(60)
        order.append("first")
    assert order == (["first", "second"] if waits else ["second", "first"])


def test_the_free_share_is_cpu_time_over_wall_time(monkeypatch):
    wall = iter(range(100))
    monkeypatch.setattr(cores, "perf_counter", lambda: next(wall))
    monkeypatch.setattr(cores, "thread_time", iter([3.0, 7.0]).__next__)
    assert cores.free_share(wanting(0), 10) == 0.4
