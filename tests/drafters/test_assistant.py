import numpy as np
import pytest
from safetensors.numpy import load_file
from support.assistant_cases import (
    CASES,
    FIXTURE,
    STEPS,
    TOKENS,
    logits_in_transformers,
    write_assistant,
    write_target,
)
from support.doubles import decode
from support.tiny import random_tokens

import specdec
from drafters import AssistantDrafter, MixDrafter, NgramDrafter
from drafters.assistant import Assistant
from specdec import FixedGate, SpecdecError, load_target
from specdec.speculation.forcing import TeacherForcing

pytestmark = pytest.mark.slow_on_stock


@pytest.fixture(scope="module")
def gemma(tmp_path_factory, path):
    return load_target(write_target(tmp_path_factory.mktemp("gemma")), weights="f32", kernels=path)


@pytest.fixture
def scores(monkeypatch):
    """Each step's logits, with -inf for a token that it does not score."""
    score, rows = Assistant.score, []

    def spy(self, x):
        logits, ids = score(self, x)
        rows.append(np.full(64, -np.inf))
        rows[-1][slice(None) if ids is None else np.array(ids)] = logits[0]
        return logits, ids

    monkeypatch.setattr(Assistant, "score", spy)
    return rows


def draft_after(tokens, drafter, target):
    drafter.attach(target)
    taps = target.prefill(target.new_cache(), tokens[:-1], ["final"]).taps
    forced = TeacherForcing(drafter, target, tokens, len(tokens) - 1, taps)
    drafter.propose(forced.cursor.catch_up(), STEPS)


@pytest.mark.parametrize("case", CASES)
def test_its_logits_match_transformers(gemma, tmp_path, scores, case):
    draft_after(TOKENS, AssistantDrafter(write_assistant(tmp_path, case)), gemma)
    expected, found = load_file(FIXTURE)[case], np.array(scores)
    scored = (
        expected > expected.min(axis=1, keepdims=True) if CASES[case] else np.isfinite(expected)
    )
    np.testing.assert_array_equal(np.isfinite(found), scored)
    np.testing.assert_allclose(found[scored], expected[scored], atol=1e-3)


@pytest.mark.transformers
@pytest.mark.parametrize("case", CASES)
def test_the_stored_logits_are_those_of_transformers(tmp_path, case):
    np.testing.assert_allclose(
        load_file(FIXTURE)[case], logits_in_transformers(tmp_path, case), atol=1e-4
    )


def test_live_it_reads_only_the_rows_that_were_kept(gemma, tmp_path, scores):
    drafter, prompt = AssistantDrafter(write_assistant(tmp_path, "plain")), random_tokens(120)
    result = decode(gemma, prompt, drafter, gate=FixedGate(STEPS, nodes=8), max_tokens=24)
    assert result.tokens == decode(gemma, prompt).tokens
    live, round = np.array(scores[8 * STEPS : 9 * STEPS]), result.rounds[8]
    draft_after((prompt + result.tokens)[: round.context + 1], drafter, gemma)
    np.testing.assert_allclose(live, scores[-STEPS:], atol=2e-3)


def test_it_is_timed_checked_and_mixed(gemma, tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.costs.measure.SWEEPS", 1)
    drafter = AssistantDrafter(write_assistant(tmp_path, "ordered"), "q8")
    specdec.check_drafter(drafter, gemma)
    prompts, mix = [random_tokens(9), random_tokens(30)], MixDrafter([NgramDrafter(), drafter])
    plain, mixed = (
        specdec.generate_batch(gemma, prompts, drafter=d, max_tokens=12) for d in (None, mix)
    )
    assert [own.tokens for own in mixed] == [own.tokens for own in plain]


def test_another_target_is_refused(target, tmp_path):
    with pytest.raises(SpecdecError, match="no sliding layer that a drafter can read"):
        AssistantDrafter(write_assistant(tmp_path, "plain")).attach(target)
