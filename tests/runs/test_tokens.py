"""The prompts and the tokens that a run keeps."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from support.tiny import oracle_logits

import specdec
from drafters import SyntheticDrafter
from specdec.prompts import Conversation
from specdec.runs.writer import RunWriter

COSTS = specdec.CostTable({}, {0: {1: 1.0, 9: 2.0}}, {"any": {0: {1: 0.1}}}, kind="written")


class Signed(SyntheticDrafter):
    """Each confidence names its token and its depth. In a tree, the right ones come second."""

    def propose(self, state, width):
        tokens = [int(token) for token in super().propose(state, width).tokens]
        return specdec.Draft(tokens, {"confidence": self.sign(tokens, range(1, len(tokens) + 1))})

    def propose_trees(self, states, depths, beams):
        chain = self.propose(states[0], depths[0]).tokens
        tokens, levels = [int(chain[0] == 0), *chain], [1, *range(1, len(chain) + 1)]
        parents = [-1, -1, *range(1, len(chain))]
        return [specdec.Draft(tokens, {"confidence": self.sign(tokens, levels)}, parents)]

    @staticmethod
    def sign(tokens, depths):
        return [0.9 - depth / 10 + token / 1e4 for token, depth in zip(tokens, depths, strict=True)]


def run(target, folder, **options):
    gates = {"Chain": specdec.FixedGate(3), "Tree": specdec.FixedGate(3, nodes=8)}
    arms = {name: specdec.Arm(Signed(0.6), gate, costs=COSTS) for name, gate in gates.items()}
    prompts = [Conversation("a", "", ("abc", "and then")), Conversation("b", "", ("cab",))]
    return specdec.run_experiment(target, prompts, arms, folder, max_tokens=20, **options)


def test_each_token_has_its_draft_and_the_targets_view(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.runs.tokens.SCORED_ROWS", 7)
    target = specdec.load_target(llama, threads=1)
    records = run(target, tmp_path / "whole", record_tokens=True)
    tokens = records.tokens
    assert len(tokens) == records.generations.new_tokens.sum()
    assert list(records.prompts.prompt) == ["abc", "and then", "cab"] * 2
    assert "target_entropy" in records.rejections

    drafted = tokens[tokens.draft_token.notna()]
    assert set(drafted.kind) == {"accepted", "corrected"}
    assert drafted.index.equals(tokens.index[tokens.kind != "plain"])
    assert ((drafted.draft_token == drafted.token) == (drafted.kind == "accepted")).all()
    signs = Signed.sign(drafted.draft_token, drafted.draft_depth)
    assert list(drafted.draft_confidence) == pytest.approx(signs)
    by_round = tokens.groupby(["run", "prompt_id", "turn", "round"]).size()
    assert list(by_round) == list(records.rounds.emitted)

    for _, rows in tokens.query("prompt_id == 'b'").groupby("run"):
        prompt, answer = target.encode("cab"), list(rows.token)
        probs = softmax(oracle_logits(llama, prompt + answer)[len(prompt) - 1 : -1], axis=1)
        assert list(rows.target_entropy) == pytest.approx(entropy(probs, axis=1), abs=0.02)
        assert list(rows.target_prob) == pytest.approx(probs[rows.position, answer], abs=0.02)
        rows = rows.dropna(subset="draft_token")
        expected = probs[rows.position, rows.draft_token.astype(int)]
        assert np.log(rows.target_prob_of_draft.to_numpy()) == pytest.approx(
            np.log(expected), abs=0.1
        )

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunWriter, "finish", Mock(side_effect=KeyboardInterrupt))
        run(target, tmp_path / "stopped")
    resumed = run(target, tmp_path / "stopped", record_tokens=True)
    pd.testing.assert_frame_equal(resumed.tokens, tokens)


def test_a_run_without_its_tokens_says_so_and_is_not_skipped(llama, tmp_path):
    target = specdec.load_target(llama, threads=1)
    with pytest.raises(specdec.SpecdecError, match="record_tokens=true"):
        run(target, tmp_path).tokens  # noqa: B018
    options = {"record_tokens": True, "skip_finished": True}
    assert [run(target, tmp_path, **options).skipped for _ in range(2)] == [False, True]


def test_a_trace_has_the_targets_entropy_where_a_draft_was_reached(llama, tmp_path):
    target = specdec.load_target(llama, threads=1)
    trace = specdec.record_trace(target, ["cab"], SyntheticDrafter(0.6), tmp_path, max_tokens=12)
    frame, prompt = trace.frame(), target.encode("cab")
    logits = oracle_logits(llama, prompt + trace.outputs[0].tokens)[len(prompt) - 1 :]
    reached = frame[frame.reached]
    expected = entropy(softmax(logits, axis=1), axis=1)[reached.anchor + reached.depth]
    assert list(reached.target_entropy) == pytest.approx(expected, abs=0.02)
    assert frame.target_entropy[~frame.reached].isna().all() and not frame.reached.all()
