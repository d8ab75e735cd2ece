"""Seeded simulations, in which the true speed-up is known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import specdec
from specdec.analysis.speedups import timed_totals
from specdec.analysis.statistics import either, infer_ratio

RECORDS = Path(__file__).parents[2] / "experiments/records"
TRIALS = 400
MIN_HITS = stats.binom.ppf(0.005, TRIALS, 0.95)


def assert_honest(found, truth, most=TRIALS - 1):
    assert MIN_HITS <= sum(own.low <= truth <= own.high for own in found) <= most
    assert all((own.p < 0.05) == (not own.low <= 1 <= own.high) for own in found)


def frame(**columns):
    times = {"decode_seconds": 1.0, "baseline_decode_seconds": 1.0}
    return pd.DataFrame({"new_tokens": 2, "baseline_new_tokens": 2} | times | columns)


def test_equal_units_give_students_t():
    logs = np.random.default_rng(0).normal(0.001, 0.001, 7)
    found = infer_ratio(np.array([np.ones(7), np.exp(-logs), np.ones(7), np.ones(7)]))
    student = stats.ttest_1samp(logs, 0)
    assert np.log(found[:2]) == pytest.approx(student.confidence_interval(), abs=2e-6)
    assert found.p == pytest.approx(student.pvalue, rel=0.01)


@pytest.mark.parametrize("name", ["headline", "drafters/mtp"])
def test_samples_of_real_prompts(name):
    """They differ in length, and the longer ones gain more. The truth is made 1, to try p too."""
    g = specdec.load_runs(RECORDS / name, outputs=False).generations
    prompts, rng = timed_totals([g]), np.random.default_rng(0)
    prompts = prompts[:, prompts.all(axis=0)]
    prompts[1] *= prompts[3].sum() / prompts[1].sum()
    for size in (4, 8, 40):
        assert_honest([infer_ratio(rng.choice(prompts, size, axis=1)) for _ in range(TRIALS)], 1)
    assert infer_ratio(prompts[:, :3]) is None


def test_batches_share_their_noise_while_the_machine_drifts():
    rng, groups = np.random.default_rng(0), np.arange(70) // 16  # the last is short
    plan = frame(prompt_id=range(70), timed_group=groups)
    found = []
    for _ in range(TRIALS):
        slowness = np.exp(rng.normal(0, 0.05, 10).cumsum()).reshape(5, 2)  # of each arm's turn
        slowness[1::2] = slowness[1::2, ::-1]  # they take turns at going first
        ours, plain = slowness[groups].T * rng.lognormal(0, 0.01, (2, 70))
        g = plan.assign(decode_seconds=ours / 1.5, baseline_decode_seconds=plain)
        found.append(infer_ratio(timed_totals([g])))
    assert_honest(found, 1.5)


@pytest.mark.parametrize("felt", [0, 0.5, 1])
def test_two_jobs_between_which_the_machine_drifts(felt):
    """Drafting feels some share of the drift that plain decoding does."""
    rng, found = np.random.default_rng(0), []
    for _ in range(TRIALS):
        totals, drift = np.ones((8, 12)), rng.lognormal(0, 0.2)
        means = [[1.1 * drift**felt], [1.5 * drift], [1.1], [1.5]]
        totals[1::2] = means * rng.lognormal(0, 0.05, (4, 12))
        found.append(either(*(infer_ratio(totals, p) for p in [(1, -1, -1, 1), (1, 0, -1, 0)])))
    assert_honest(found, 1, most=TRIALS)


def test_a_unit_holds_all_that_a_conversation_or_a_batch_joins():
    threes, twos = (
        frame(run=str(size), prompt_id=range(12), timed_group=np.arange(12) // size)
        for size in (3, 2)
    )
    assert timed_totals([threes])[0].tolist() == [3] * 4
    assert timed_totals([threes, twos])[[0, 4]].tolist() == [[6, 6], [6, 6]]
    assert timed_totals([pd.concat([threes, threes.assign(run="again")])])[0].tolist() == [6] * 4
    other_prompts = threes.assign(run="other", prompt_hash="other")
    assert timed_totals([pd.concat([threes, other_prompts])])[0].tolist() == [3] * 8
