import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from specdec.store import turns
from specdec.store.turns import taking_turn
from specdec.system import cores


@pytest.mark.parametrize(
    ("platform", "first", "second", "waits"),
    [
        *[("linux", 4, 1, True), ("linux", 1, 4, True), ("linux", 3, 2, True)],
        *[("linux", 2, 2, False), ("linux", 1, None, True), ("darwin", None, None, True)],
    ],
)
def test_jobs_wait_only_if_their_threads_do_not_fit(monkeypatch, platform, first, second, waits):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(turns, "usable_cpus", lambda: 4)
    monkeypatch.setattr(turns, "sys", SimpleNamespace(platform=platform))
    settled, order = threading.Event(), []
    monkeypatch.setattr(turns.log, "info", lambda message: settled.set())

    def other():
        with taking_turn(second):
            order.append("second")
            settled.set()

    with ThreadPoolExecutor(1) as pool, taking_turn(first), taking_turn(first):
        pool.submit(other)
        assert settled.wait(60)
        order.append("first")
    assert order == (["first", "second"] if waits else ["second", "first"])


def test_the_free_share_is_cpu_time_over_wall_time(monkeypatch):
    wall = iter(range(100))
    monkeypatch.setattr(cores, "perf_counter", lambda: next(wall))
    monkeypatch.setattr(cores, "thread_time", iter([3.0, 7.0]).__next__)
    assert cores.free_share(None, 10) == 0.4
