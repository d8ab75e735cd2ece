import json
from dataclasses import replace

import numpy as np
import pytest

import specdec
from drafters import ModelDrafter, NgramDrafter
from specdec import CostTable, SpecdecError
from specdec.costs import measure
from specdec.costs.store import cost_key, find_costs
from specdec.costs.timers import DraftTimer

TABLE = CostTable(
    {"hardware": "a chip"},
    verify_ms={100: {1: 10.0, 2: 30.0, 4: 20.0}, 300: {1: 20.0, 2: 50.0, 4: 40.0}},
    draft_ms={"ngram": {100: {1: 1.0, 3: 5.0}}},
    draft_batch_factor={"ngram": {1: 1.0, 5: 3.0}},
)


def test_look_ups_are_straight_lines_between_points():
    prices = TABLE.prices("ngram")
    assert [prices.verify(rows, 5) for rows in (1, 2, 3, 4)] == [10, 30, 25, 20]
    assert prices.verify(3, 150) == 30
    assert [prices.draft(width, 50) for width in (0, 1, 2)] == [0, 1, 3]
    assert prices.draft(3, 50, sequences=3) == 10
    assert not prices.extrapolated


@pytest.mark.parametrize(("rows", "context", "ms"), [(8, 100, 40), (1, 500, 30)])
def test_look_ups_beyond_the_table_are_flagged(rows, context, ms):
    prices = TABLE.prices("ngram")
    assert prices.verify(rows, context) == ms
    assert prices.extrapolated


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_table_reads_back(tmp_path, encoding):
    TABLE.save(file := tmp_path / "costs.json")
    assert json.loads(file.read_text())["verify_ms"]["100"]["2"] == 30
    file.write_text(file.read_text(), encoding=encoding)
    assert CostTable.load(file) == TABLE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "Expecting"),
        ("[]", "Cannot read"),
        ('{"format_version": 99}', "newer specdec"),
        ('{"format_version": 1, "key": {}}', "lacks 'verify_ms'"),
        ('{"format_version": 1, "key": {}, "verify_ms": {"1": {"1": -2}}}', "above 0"),
        ('{"format_version": 1, "key": {}, "verify_ms": {"1": {}}}', "empty"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, cause):
    (file := tmp_path / "costs.json").write_text(text)
    with pytest.raises(SpecdecError, match=cause):
        CostTable.load(file)


@pytest.mark.parametrize(
    "part", ["hardware", "mlx", "kernels", "kernel_version", "threads", "model_revision", "weights"]
)
def test_a_table_from_elsewhere_is_refused(target, part):
    table = replace(TABLE, key=cost_key(target) | {part: "other"})
    with pytest.raises(SpecdecError, match=f"{part}='other'"):
        specdec.stream(target, [1], drafter=NgramDrafter(), costs=table)


def test_a_table_from_older_kernels_still_serves(target):
    table = replace(TABLE, key=cost_key(target) | {"kernel_version": 1})
    assert cost_key(target)["kernel_version"] > 1
    assert specdec.generate(target, [1], costs=table, max_tokens=2).tokens


def test_costs_are_measured_once_and_only_what_is_missing(llama, relative, monkeypatch, tmp_path):
    target = specdec.load_target(llama)
    specdec.generate(target, "hi", drafter=NgramDrafter(), max_tokens=4)  # tunes by itself
    (file,) = (tmp_path / "cache/specdec/costs").rglob("*.json")
    first = CostTable.load(file)
    assert all({1, 8, 32} <= set(curve) for curve in first.verify_ms.values())
    assert len(first.verify_ms) == 2

    model = ModelDrafter(relative)
    second = find_costs(target, NgramDrafter(), model)
    assert (second.verify_ms, second.draft_ms["ngram"]) == (
        first.verify_ms,
        first.draft_ms["ngram"],
    )
    assert set(second.draft_ms) == {"ngram", model.cost_key}
    assert find_costs(target, model) == second
    assert find_costs(specdec.load_target(llama, weights="q4")).draft_ms == {}

    file.write_text("{")
    assert find_costs(target).draft_ms == {}
    assert CostTable.load(file).key == first.key


def fake_machine(monkeypatch, seconds):
    """Times the verify passes on a pretend clock, where one takes `seconds(context, rows)`."""
    clock = [0.0]

    def timer(self, context, rows):
        clock[0] += (taken := seconds(context, rows))
        return taken

    monkeypatch.setattr(measure, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(measure.VerifyTimer, "__call__", timer)
    monkeypatch.setattr(measure.VerifyTimer, "plain_step", lambda self, at: timer(self, at, 1))
    return clock


def test_bursts_of_noise_do_not_reach_the_table(target, monkeypatch):
    slowdowns = iter(np.where(np.arange(1000) % 60 < 15, 5, 1))
    fake_machine(monkeypatch, lambda _, rows: next(slowdowns) * (10 + rows) / 1000)
    for curve in measure.measure_verify(target).values():
        assert curve == {rows: 10 + rows for rows in measure.ROWS}


@pytest.mark.parametrize(("step", "most_seconds"), [(0.1, 30), (30, 2700)])
def test_a_slow_machine_gets_a_smaller_table(target, monkeypatch, step, most_seconds):
    clock = fake_machine(monkeypatch, lambda _, rows: step * rows)
    curves = measure.measure_verify(target)
    assert clock[0] <= most_seconds
    assert len(curves) == 2
    for curve in curves.values():
        assert {1, 2, 4, 8} <= curve.keys() < set(measure.ROWS)
        assert curve[8] == pytest.approx(8000 * step)


def test_a_drafter_is_timed_on_taps_of_the_models_own_type(llama, path):
    class Listener(specdec.Drafter):
        taps = ("final",)

        def commit(self, state, tokens, taps):
            heard.add(taps["final"].dtype)

        def propose(self, state, width):
            return specdec.Draft([1])

    target, heard = specdec.load_target(llama, weights="bf16", kernels=path), set()
    specdec.generate(target, [1, 2], drafter=Listener(), gate=specdec.FixedGate(1), max_tokens=4)
    DraftTimer(target, Listener())(8, 1)
    assert len(heard) == 1


def test_a_draft_near_the_contexts_end_is_timed_with_room_for_it(target):
    class Measuring(NgramDrafter):
        def propose(self, state, width):
            ends.append(len(state.tokens) + width)
            return super().propose(state, width)

    ends, timer = [], measure.DraftTimer(target, Measuring())
    for _ in range(50):
        timer(target.context_length - 64, 16)
    assert target.context_length - 8 < max(ends) <= target.context_length
