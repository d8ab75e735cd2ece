import pytest

import specdec
from drafters import SyntheticDrafter
from specdec.engine import Request
from specdec.runs import Arm, Conversation, LazyTarget, run_experiment

PROMPTS = [Conversation(name, "", (name * 3,)) for name in "ab"]


def test_it_runs_skips_and_refuses_with_no_config(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.costs.measure.SWEEPS", 1)
    arms = [Arm(SyntheticDrafter(1.0), tmp_path / "runs/a"), Arm(None, tmp_path / "runs/b")]

    def run(target, max_tokens=7):
        request, gate = Request([], max_tokens, end_tokens=()), specdec.FixedGate(2)
        return run_experiment(target, arms, PROMPTS, request, gate=gate, skip_finished=True)

    first = run(specdec.load_target(llama))
    assert [(s["tokens_per_round"], s["identical"]) for s in first.summaries] == [(3, 1), (1, 1)]
    assert list(specdec.load_runs(tmp_path / "runs").runs["config.gate.width"]) == [2, 2]

    never_loaded = LazyTarget(str(llama), None, pytest.fail)
    again = run(never_loaded)
    assert (first.skipped, again.skipped, again.summaries) == (False, True, first.summaries)
    with pytest.raises(specdec.SpecdecError, match="max_tokens=7 there, and 8 here"):
        run(never_loaded, max_tokens=8)
