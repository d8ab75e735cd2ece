"""Seeded simulations, in which the true speed-up is known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import specdec
from specdec.analysis.metrics import acceptance_intervals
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


@pytest.mark.parametrize("truth", [1.0, 1.1, 1.3])
def test_as_many_prompts_as_it_asks_for_settle_a_ratio(truth):
    rng = np.random.default_rng(0)

    def sample(size):
        lengths = rng.uniform(0.5, 1.5, size)
        ours = lengths * rng.lognormal(-(0.3**2) / 2, 0.3, size) / truth
        return infer_ratio(np.array([lengths, ours, lengths, lengths]))

    needed = np.median([6 * first.growth for _ in range(200) if (first := sample(6)).growth])
    for factor, (low, high) in [(1 / 8, (0, 0.4)), (4, (0.8, 1))]:
        size = max(4, round(factor * needed))
        assert low <= np.mean([sample(size).growth is None for _ in range(100)]) <= high


def test_the_prompts_needed_are_the_textbooks():
    """A paired t test needs 34 pairs for a power of 80% at half a standard deviation."""
    logs = 0.2 + 0.4 * stats.zscore([-2, -1, -1, 0, 0, 1, 1, 2], ddof=1)
    found = infer_ratio(np.array([np.exp(logs), np.ones(8), np.ones(8), np.ones(8)]))
    effect = np.log(np.exp(logs).mean()) / (np.exp(logs).std(ddof=1) / np.exp(logs).mean())
    assert 8 * found.growth == pytest.approx(34 * (0.5 / effect) ** 2, rel=0.15)


def test_acceptance_is_covered_although_a_conversations_rounds_are_alike():
    rng, hits = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        accepted = rng.random((8, 30)) < rng.beta(6, 4, (8, 1))
        rounds = {"prompt_id": np.arange(8).repeat(30), "accepted": accepted.ravel().astype(int)}
        ((low, high),) = acceptance_intervals(pd.DataFrame(rounds).assign(drafted=1, emitted=2))
        hits += low <= 0.6 <= high
    assert MIN_HITS <= hits < TRIALS
