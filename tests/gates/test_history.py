"""What the cost gate learns across prompts."""

import numpy as np
import pytest
from support.doubles import decode

import specdec
from drafters import SyntheticDrafter
from specdec import CostGate, CostTable, FixedGate
from specdec.gates.history import Answer, History
from specdec.speculation import DraftTree
from specdec.speculation.state import pack_state, unpack_state
from specdec.traces.store import Trace, TracedOutput, TraceInfo

# A step takes 1, a further row 0.1, a drafted token 0.1, and reading a row 0.02.
COSTS = CostTable(
    {},
    {0: {1: 1.0, 33: 4.2}},
    {"any": {0: {1: 0.1, 8: 0.8}}},
    kind="written",
    catch_up_ms={"any": {100: 2.0}},
)


def replayed(gate, answers, max_tokens=128):
    """Each answer is (prompt tokens, length, acceptance). Returns each one's rounds."""
    rng, outputs = np.random.default_rng(0), []
    for number, (prompt, length, acceptance) in enumerate(answers):
        right = (rng.random(length + 8) < acceptance).astype(int).tolist()
        drafts = [DraftTree(right[anchor + 1 :][:8]) for anchor in range(length - 1)]
        outputs.append(TracedOutput(str(number), 0, "", prompt, max_tokens, [1] * length, drafts))
    trace = Trace(TraceInfo("coin", "any", True, 8, True), outputs, COSTS)
    return specdec.replay(trace, gate).rounds


def speedup(answers):
    rounds = [round for answer in answers for round in answer]
    return sum(r.emitted for r in rounds) / sum(r.draft_ms + r.verify_ms for r in rounds)


def first_draft(rounds):
    return next((number for number, round in enumerate(rounds) if round.width), None)


def test_a_slow_prefill_is_paid_for_at_once_where_answers_have_been_long():
    first, *_, last = replayed(CostGate(), [(1000, 128, 0.8)] * 4)
    assert first_draft(first) > 10
    assert first_draft(last) == 0


def test_a_prefill_is_spared_where_answers_have_been_short():
    first, *_, last = replayed(CostGate(), [(500, 8, 0.8)] * 8)
    assert (first_draft(first), first_draft(last)) == (0, None)


@pytest.mark.parametrize("room", [1000, 80, 10])
def test_the_rest_of_an_answer(room):
    """After 10 tokens, the default has 42 to come. Of the answers that got so far, one has 90. The
    one that was cut at 40 has 30 + 72, and half the weight for its prompt of twice the length."""
    lengths = [(100, 5, True), (100, 100, True), (200, 40, False)]
    history = History(Answer(*answer, [0], [0], 1.0) for answer in lengths)
    rest = np.average(np.minimum([42, 90, 102], room), weights=[1, 1, 0.5])
    assert history.tokens_to_come(100, 10, room) == pytest.approx(rest)


def test_a_useless_drafter_costs_under_a_hundredth():
    assert speedup(replayed(CostGate(), [(30, 128, 0.0)] * 12)) > 0.99


def test_a_drafter_that_was_useless_is_tried_again():
    answers = replayed(CostGate(), [(60, 128, 0.0)] * 4 + [(60, 128, 0.9)] * 8)
    assert speedup(answers[-3:]) > 2


@pytest.mark.parametrize("acceptance", [0.4, 0.8])
def test_on_like_answers_it_equals_the_best_fixed_width(acceptance):
    answers = [(30, 128, acceptance)] * 12
    best = max(speedup(replayed(FixedGate(width), answers)) for width in range(1, 6))
    assert speedup(replayed(CostGate(), answers)) > 0.985 * best


def test_the_engine_tells_a_whole_answer_from_one_that_was_cut(target):
    gate = CostGate()
    options = {"gate": gate, "costs": COSTS, "max_tokens": 12}
    cut = decode(target, [1, 2, 3], SyntheticDrafter(), **options).tokens
    end = next(token for token in cut if token != cut[0])
    whole = decode(target, [1, 2, 3], SyntheticDrafter(), end_tokens=[end], **options).tokens
    saved = unpack_state(*pack_state(gate.state_dict()))
    assert [answer[:3] for answer in saved["answers"]] == [(3, 12, False), (3, len(whole), True)]

    resumed = CostGate()
    resumed.load_state_dict(saved)
    assert resumed.start().estimate.probs == gate.start().estimate.probs
    resumed.load_state_dict({})  # what a run of 0.2.0 stored for this gate
    assert resumed.state_dict() == {}
