"""A derived figure is what its heading says."""

import cProfile
import itertools
import json
import pstats

import numpy as np
import pandas as pd
import pytest
from support.made_up_runs import write_run

import specdec
from specdec.analysis import read_summary
from specdec.analysis.methods import find_methods
from specdec.report.headroom import imagined_speedups
from specdec.report.results import pairs_table
from specdec.report.widths import width_series


def prices(verify_ms):
    table = specdec.CostTable({}, {0: verify_ms}, {"any": {0: {1: 1, 4: 4}}}, kind="written")
    return table.prices("any")


def rounds(**columns):
    frame = pd.DataFrame({"run": "r", "prompt_id": "p", "turn": 0, "context": 9} | columns)
    return frame.assign(round=frame.index, emitted=frame.accepted + 1, rows=frame.drafted + 1)


def test_what_a_perfect_gate_a_free_drafter_and_free_rows_would_give():
    times = {"draft_ms": [30.0, 8.0, 8.0], "verify_ms": 36.0, "other_ms": 1.0}
    r, plain_ms = rounds(drafted=4, accepted=[4, 1, 0], **times), 8 * 20
    found = imagined_speedups(r, prices({1: 10, 5: 18}), plain_ms / 157)
    perfect = (30 + 36 + 1) + (2 + 24 + 1) + 20  # the last round is a plain step
    assert found == pytest.approx(plain_ms / np.array([perfect, 3 * 37, 46 + 3 * 21]))


def test_no_estimate_passes_its_bounds_whatever_the_table_says():
    rng = np.random.default_rng(0)
    for _ in range(40):
        drafted = rng.integers(0, 5, 12)
        times = {f"{phase}_ms": rng.uniform(0, 30, 12) for phase in ("draft", "verify", "other")}
        r = rounds(drafted=drafted, accepted=rng.binomial(drafted, rng.choice([0, 0.6])), **times)
        table = dict(enumerate(rng.choice([1, 3, 30], 5), 1))  # it may be flat, or dip
        speedup, ceiling = rng.uniform(0.3, 2), r.emitted.mean()
        for estimate in imagined_speedups(r, prices(table), speedup):
            assert min(speedup, ceiling) - 1e-9 <= estimate <= ceiling + 1e-9


def write_loaded(folder, rate, last_token, **manifest):
    """The engine's own time for a token is half of plain decoding's, whatever a client waits."""
    waits = {"token_seconds": [0.5] * 20 + [last_token], "baseline_token_seconds": [4.0] * 21}
    options = {"config": {"load": {"rate": rate}}, "fields": {"arrival_seconds": 0.0} | waits}
    write_run(folder, [(1, 2)] * 4, job="j", batch_size=32, **options, **manifest)


def test_under_load_a_ratio_is_of_waits_at_one_rate(tmp_path):
    for job, (rate, drafter, last) in enumerate([(1, "a", 2), (1, "b", 4), (9, "a", 5)]):
        write_loaded(tmp_path / str(job), rate, last, drafter=drafter)
    records = specdec.load_runs(tmp_path)
    assert list(records.table("main").query("pooled").speedup) == [2, 1, 0.8]
    (pair,) = records.table("pairs").itertuples()
    assert (pair.Method, pair.Against, pair.Ratio) == ("b, load.rate=1", "a, load.rate=1", 0.5)
    overview = records.table("overview", baseline="0")
    assert list(overview.Ratio.fillna(0)) == [1, 0.5, 0]
    assert set(overview["First token, s"]) == {0.5}
    assert records.table("definitions")["DFlash speed-up"].isna().all()
    assert "share of a pass" in records.figure("round_time").axes[0].get_xlabel()

    released = {"format_version": 1, "outputs": 4, "timed_units": 1, "load": {}, "speedup": 2}
    (tmp_path / "2/summary.json").write_text(json.dumps(released))
    assert read_summary(tmp_path / "2")["speedup"] == 0.8


def test_of_many_arms_each_meets_the_fastest(tmp_path):
    for job, seconds in enumerate([5, 4, 3, 1, 2, 6, 7]):
        write_run(tmp_path / str(job), [(seconds, 8)] * 2, drafter=f"d{seconds}", job="j")
    pairs = specdec.load_runs(tmp_path).table("pairs")
    assert (len(pairs), set(pairs.Against), pairs.Ratio.max()) == (6, {"d1"}, 0.5)


def test_a_cause_that_was_not_looked_for_is_not_absent(tmp_path):
    write_run(tmp_path / "a", [(1, 2)] * 2)
    causes = {"logit_gap": 9.0, "entropy": 0.0, "in_vocabulary": True}
    causes["second_choice"] = [True, False, None, None]
    pd.DataFrame(causes).to_parquet(tmp_path / "a/rejections.parquet")
    row = specdec.load_runs(tmp_path).table("rejections").iloc[0]
    assert (row["Second choice"], row["None of these"]) == ("50%", "50%")


def test_the_closed_form_is_not_drawn_for_a_drafter_that_often_has_no_draft(tmp_path):
    for width in (1, 3):
        drafted = np.tile([width, 0], 10)
        columns = {"drafted": drafted, "rows": drafted + 1, "accepted": drafted.clip(max=1)}
        write_run(tmp_path / str(width), [(1, 2)] * 2, width=width, columns=columns)
    (legend,) = specdec.load_runs(tmp_path).figure("speedup_by_depth").legends
    assert [text.get_text() for text in legend.texts] == ["d"]


def test_sorting_jobs_into_methods_takes_calls_in_proportion(tmp_path):
    write_run(tmp_path / "a", [(1, 2)])
    one = specdec.load_runs(tmp_path)

    def calls(jobs):
        def copies(frame):
            return pd.concat([frame.assign(run=str(n)) for n in range(jobs)], ignore_index=True)

        runs = copies(one.runs).assign(job=lambda r: r.run, **{"config.drafter.n": range(jobs)})
        many = specdec.Runs(
            tmp_path, runs, copies(one.generations), copies(one.rounds), one.replays
        )
        with cProfile.Profile() as profile:
            methods = find_methods(many)
            assert (pairs_table(methods), len(width_series(methods))) == (None, jobs)
        return pstats.Stats(profile).total_calls

    assert calls(100) < 10 * calls(10)


def test_a_line_over_several_loads_is_not_titled_with_one(tmp_path):
    for job, (rate, drafter) in enumerate(itertools.product([1, 3, 9], "ab")):
        write_loaded(tmp_path / str(job), rate, 2, drafter=drafter)
    figure = specdec.load_runs(tmp_path).figure("gain_by_load")
    assert [axes.get_title() for axes in figure.axes] == [""]
    assert [text.get_text() for text in figure.legends[0].texts[:2]] == ["a", "b"]
