"""What the prompt's length does to a speed-up: the figure by context, and the prefill's table."""

import numpy as np
import pytest
from support.made_up_runs import write_run

import specdec

NOISE = np.random.default_rng(0).lognormal(0, 0.05, (17, 2))


def test_the_figure_has_a_point_for_each_length_with_enough_prompts(tmp_path):
    seconds = NOISE * [*[(1, 2), (4, 3)] * 8, (1, 9)]
    lengths = [*[100, 7000, 140, 9000] * 4, 1000]
    write_run(tmp_path / "alone", seconds, lengths=lengths, drafter="mtp")
    write_run(tmp_path / "batched", seconds, lengths=lengths, drafter="ngram", batch_size=2)
    figure = specdec.load_runs(tmp_path).figure("speedup_by_context")

    (bars,) = figure.axes[0].containers
    short, long = (seconds[start:16:2].sum(axis=0) for start in (0, 1))
    expected = np.array([[120, short[1] / short[0]], [8000, long[1] / long[0]]])
    assert bars.lines[0].get_xydata() == pytest.approx(expected)
    for ((_, low), (_, high)), truth in zip(bars[2][0].get_segments(), [2, 0.75], strict=True):
        assert 0.85 * truth < low < truth < high < 1.15 * truth
    remarks = " ".join(figure.legends[0].get_title().get_text().split())
    assert "being batched: N-gram" in remarks and "needs 4 prompts" in remarks


def test_prompts_of_one_length_give_no_figure(tmp_path):
    write_run(tmp_path / "run", NOISE, lengths=[100, 140])
    with pytest.raises(specdec.SpecdecError, match="no figure 'speedup_by_context'"):
        specdec.load_runs(tmp_path).figure("speedup_by_context")


def test_the_speedup_with_the_prefill_worked_by_hand(tmp_path):
    """Each prefill takes a second. In x, the mean of 1/2 and 1/4 is over that of 1/4 and 1/8."""
    write_run(tmp_path / "run", [(1, 3), (1, 1), (3, 7), (4, 4)], categories="xy")
    records = specdec.load_runs(tmp_path)
    (row,) = records.table("with_prefill").itertuples()
    assert (row.x, row.y) == (2, 1)
    speedup, interval = row.All.split()
    low, high = map(float, interval.strip("()").split("\N{EN DASH}"))
    assert float(speedup) == records.table("definitions")["Spec-Bench speed-up"][0] == 1.35
    assert low < 1 < 1.35 < high


def test_a_repeat_does_not_narrow_the_prefills_interval(tmp_path):
    write_run(tmp_path / "0", NOISE)
    once = specdec.load_runs(tmp_path).table("with_prefill").All[0]
    write_run(tmp_path / "1", NOISE, config={"repeat": 1})
    assert list(specdec.load_runs(tmp_path).table("with_prefill").All) == [once]
