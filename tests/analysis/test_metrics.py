import numpy as np

from specdec.analysis import summarise
from specdec.report.tables import format_summaries
from specdec.text.loops import ends_in_loop


def generation(prompt_id, count, seconds, baseline_seconds, **rest):
    return {
        "prompt_id": prompt_id,
        "turn": 0,
        "tokens": list(range(count)),
        "baseline_tokens": list(range(count)),
        "decode_seconds": seconds,
        "baseline_decode_seconds": baseline_seconds,
        "first_token_seconds": 0.5,
        "baseline_first_token_seconds": 0.25,
        "finish_reason": "end_token",
        "divergence": None,
        **rest,
    }


def test_a_run_worked_by_hand():
    fork = {"position": 1, "logit_gap": 0.01}
    generations = [
        generation("a", 8, 1.0, 3.0, finish_reason="max_tokens"),
        generation("b", 4, 1.0, 2.0, baseline_tokens=[0, 9, 9, 9], divergence=fork),
    ]
    names = ("width", "drafted", "accepted", "emitted")
    # The last round ended on its first draft token, so its second was never tried.
    outcomes = [(3, 3, 3, 4), (3, 2, 1, 2), (0, 0, 0, 1), (1, 1, 0, 1), (2, 0, 0, 1), (2, 2, 1, 1)]
    rounds = [
        dict(zip(names, row, strict=True), prompt_id=prompt_id, turn=0)
        for prompt_id, row in zip("aaabbb", outcomes, strict=True)
    ]
    summary = summarise(generations, rounds)

    assert summary["tokens_per_second"] == 5
    assert summary["baseline_tokens_per_second"] == 2
    assert summary["speedup"] == 2.5
    assert (summary["speedup_ci"], summary["speedup_p"], summary["timed_units"]) == (None, None, 2)
    assert summary["tokens_per_round"] == 10 / 6
    assert (summary["identical"], summary["cut_off"], summary["width_zero_share"]) == (
        0.5,
        1,
        1 / 6,
    )
    assert summary["first_divergence"] == {"prompt_id": "b", "turn": 0, **fork}
    by_position = [(p["rounds"], p["acceptance"]) for p in summary["acceptance_by_position"]]
    assert by_position == [(4, 0.75), (2, 0.5), (1, 1.0)]

    table = format_summaries([summary | {"drafter": "mine", "gate": "cost", "synthetic": True}])
    for text in ("2.50x", "This run has 2.", "1/2", "not a real drafter", "first differs in b"):
        assert text in table


def test_the_interval_is_paired():
    seconds = np.random.default_rng(0).uniform(1, 50, 30)
    lines = [generation(i, 20, s, 1.5 * s + 0.01 * (-1) ** i) for i, s in enumerate(seconds)]
    summary = summarise(lines, [])
    low, high = summary["speedup_ci"]
    assert 1.499 < low < 1.5 < high < 1.501
    labels = {"drafter": "x", "gate": "y", "synthetic": False}
    assert "1.50 to 1.50" in format_summaries([summary | labels])


def test_a_grammars_tokens_are_not_the_drafters():
    names = ("drafted", "accepted", "forced", "forbidden", "emitted")
    outcomes = [
        (5, 5, 5, 0, 6),  # all forced: the drafter was not tried
        (4, 3, 2, 0, 4),  # one right, then a miss
        (3, 3, 2, 1, 4),  # one right, then one that the grammar forbade
        (2, 2, 0, 0, 3),  # two right
    ]
    rounds = [dict(zip(names, row, strict=True), prompt_id="a", turn=0) for row in outcomes]
    summary = summarise([generation("a", 18, 1.0, 1.0)], rounds)
    by_position = [(p["rounds"], p["acceptance"]) for p in summary["acceptance_by_position"]]
    assert (by_position, summary["tokens_per_round"]) == ([(3, 1), (3, 1 / 3)], 8 / 4)


def test_outputs_of_one_token_have_no_rate():
    summary = summarise([generation("a", 1, 0.0, 0.0), generation("b", 0, 0.0, 0.0)], [])
    assert summary["speedup"] is summary["speedup_ci"] is summary["tokens_per_round"] is None
    assert "2/2" in format_summaries([summary | {"drafter": "x", "gate": "y", "synthetic": False}])


def test_loops():
    assert ends_in_loop([9, 8, 7] + [1, 2, 3, 4, 5] * 5)
    assert not ends_in_loop([1, 2, 3, 4, 5] * 5 + [6])
    assert not ends_in_loop(list(range(20)) * 2)
    assert not ends_in_loop([1, 1, 1])
