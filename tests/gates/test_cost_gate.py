import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from support.doubles import FunctionDrafter, decode, situation

from drafters import SyntheticDrafter
from specdec import CostGate, CostTable, FixedGate, Situation, SpecdecError
from specdec.gates.cost import best_widths
from specdec.speculation import Candidate

pytestmark = pytest.mark.slow_on_stock


def prices(verify, draft):
    """From functions of (rows, context) and of the width."""
    return SimpleNamespace(
        verify=verify,
        draft=lambda width, _, sequences=1: sequences * draft(width),
        whole_rounds=False,
    )


def tell(gate, state, drafted, accepted):
    gate.observe(state, drafted, accepted)
    if drafted:
        gate.review(state, min(accepted + 1, drafted), accepted)


def simulate(table, acceptance, tokens=4000, context=100):
    """Runs the gate against a coin, on a clock that the table drives."""
    gate, rng = CostGate(), np.random.default_rng(0)
    state, done, clock, rounds = gate.start(), 0, 0.0, []
    while done < tokens:
        (width,) = gate.plan(situation([state], table, context=context))
        right = rng.random(width) < acceptance(done)
        accepted = int(np.cumprod(right).sum())
        tell(gate, state, width, accepted)
        rounds.append((done, width))
        done += accepted + 1
        clock += table.verify(width + 1, context) + table.draft(width, context)
    return SimpleNamespace(rounds=rounds, speedup=done * table.verify(1, context) / clock)


CHEAP = prices(lambda rows, _: 1 + 0.1 * (rows - 1), lambda width: 0.15 * width)


@pytest.mark.parametrize("seed", range(40))
def test_equals_brute_force_on_stepped_and_dipping_tables(seed):
    rng = np.random.default_rng(seed)
    count, prompt_rows = 1 + seed % 3, int(rng.integers(0, 3))
    verify = 1 + np.cumsum(rng.choice([0, 0, 0.1, 1.5], 40)) + rng.uniform(0, 0.5, 40)
    # Alone, a sequence may have any draft curve. A batch is priced exactly if it is a line.
    draft = np.cumsum([0, *(rng.uniform(0, 0.3, 8) if count == 1 else [0.1] * 8)])
    table = prices(lambda rows, _: verify[rows], draft.__getitem__)
    chances, limits = rng.uniform(0.2, 1, count), rng.integers(0, 9, count).tolist()

    def rate(widths):
        tokens = sum(a**i for a, w in zip(chances, widths, strict=True) for i in range(w + 1))
        ms = verify[count + prompt_rows + sum(widths)]
        if (prompts := verify[count + prompt_rows] - verify[count]) > 0:
            ms = max(ms - prompts, verify[count])
        return tokens / (ms + sum(draft[list(widths)]))

    best = max(itertools.product(*(range(limit + 1) for limit in limits)), key=rate)
    batch = Situation([Candidate(None, 100, n, None) for n in limits], prompt_rows, table, "")
    assert best_widths(batch, [[a] * 8 for a in chances]).widths == list(best)


def test_a_prompt_in_the_pass_makes_no_row_cheaper():
    table = prices(lambda rows, _: float(rows), lambda width: 0.0)  # bound by arithmetic
    batch = Situation([Candidate(None, 100, 8, None)] * 4, 200, table, "")
    assert best_widths(batch, [[0.8] * 8] * 4) == ([0] * 4, 1, 0)


def test_a_batch_is_priced_by_its_total_rows_and_its_shared_drafting():
    def widths(count, draft):
        table = SimpleNamespace(verify=lambda rows, _: max(1, rows / 8), draft=draft)
        return best_widths(situation([None] * count, table), [[0.8] * 8] * count).widths

    def together(width, context, sequences):
        return 0.2 * width

    assert widths(4, together) == [1] * 4  # fills the eight rows that are free
    assert widths(8, together) == [0] * 8
    assert widths(4, lambda width, _, sequences: 0.25 * width * sequences) == [0] * 4


def test_where_no_width_could_pay_it_never_drafts():
    run = simulate(prices(lambda rows, _: rows, lambda width: 0.1 * width), lambda _: 1.0)
    assert {width for _, width in run.rounds} == {0}


def test_a_useless_drafter_costs_at_most_one_probe_in_32_rounds():
    run = simulate(CHEAP, lambda _: 0.0)
    late = [width for done, width in run.rounds if done > 200]
    assert sum(late) <= len(late) / 32
    assert run.speedup > 0.98


def test_it_comes_back_when_the_drafter_becomes_right():
    run = simulate(CHEAP, lambda done: float(done >= 1000), tokens=1200)
    assert all(width >= 2 for done, width in run.rounds if done > 1060)


@pytest.mark.parametrize("acceptance", [0.4, 0.7, 0.95])
def test_it_comes_close_to_the_best_fixed_width(acceptance):
    best = max(sum(acceptance**i for i in range(w + 1)) / (1 + 0.25 * w) for w in range(9))
    assert simulate(CHEAP, lambda _: acceptance).speedup > 0.94 * best


def test_it_narrows_where_a_long_context_makes_rows_dear():
    table = prices(lambda rows, context: 1 + rows * context / 8000, lambda width: 0.1 * width)
    short, long = (simulate(table, lambda _: 0.8, context=c).rounds for c in (100, 16000))
    assert np.mean([w for _, w in long]) < np.mean([w for _, w in short]) / 2


@pytest.mark.parametrize("gate", [CostGate, FixedGate])
@pytest.mark.parametrize("width", [-1, 2.5, 10**6])
def test_bad_widths_are_refused(gate, width):
    with pytest.raises(SpecdecError, match="width"):
        gate(width)


@pytest.mark.parametrize("width", [1, 8])
def test_the_estimate_is_unbiased_at_any_width(width):
    gate, rng = CostGate(), np.random.default_rng(0)
    state = gate.start()
    for acceptance in (0.9, 0.1, 0.9):
        seen = []
        for _ in range(1500):
            tell(gate, state, width, int(np.cumprod(rng.random(width) < acceptance).sum()))
            seen.append(state.estimate.acceptance)
        assert np.mean(seen[200:]) == pytest.approx(acceptance, abs=0.03)


def test_positions_get_estimates_of_their_own():
    gate, rng = CostGate(), np.random.default_rng(0)
    state = gate.start()
    for _ in range(300):
        tell(gate, state, 3, int(np.cumprod(rng.random(3) < [0.95, 0.9, 0.1]).sum()))
    assert state.estimate.probs[0] > 0.8 > 0.45 > state.estimate.probs[2]


def test_a_costly_drafter_that_proposes_nothing_is_left_idle(target):
    costs = CostTable({}, {0: {1: 1.0, 32: 2.0}}, {"any": {0: {1: 0.3, 8: 1.0}}}, kind="written")
    silent = FunctionDrafter(lambda *_: [])
    rounds = decode(target, [1], silent, gate=CostGate(), costs=costs, max_tokens=150).rounds
    assert sum(r.width > 0 for r in rounds[75:]) <= 3


class LateBloomer(SyntheticDrafter):
    def propose(self, state, width):
        self.acceptance = float(len(state.tokens) >= 150)
        return super().propose(state, width)


def test_live_it_probes_with_no_rows_and_is_back_within_40_tokens(target):
    options = {"gate": CostGate(), "costs": CostTable.load("m4-pro"), "max_tokens": 200}
    rounds = decode(target, [1], LateBloomer(), **options).rounds
    idle = [r for r in rounds if 60 < r.context < 148]
    assert {r.rows for r in idle} == {1}
    assert 0 < sum(r.width for r in idle) <= 3
    assert next(r.context for r in rounds if r.accepted) < 150 + 40


def with_catch_up(row_ms):
    verify, draft = {0: {1: 1.0, 32: 4.0}}, {"any": {0: {1: 0.3, 8: 2.4}}}
    return CostTable({}, verify, draft, kind="written", catch_up_ms={"any": {100: 100 * row_ms}})


def priced_rounds(target, costs, prompt, acceptance, tokens):
    """The rounds, and their speed-up by the table, with the drafter's reading."""
    options = {"gate": CostGate(), "costs": costs, "max_tokens": tokens}
    rounds = decode(target, [1] * prompt, SyntheticDrafter(acceptance), **options).rounds
    table, clock, behind = costs.prices("any"), 0.0, prompt
    for r in rounds:
        clock += table.verify(r.rows, 0) + table.draft(r.width, 0)
        clock += table.catch_up(behind) if r.width else 0
        behind = 0 if r.width else behind + 1
    return rounds, sum(r.emitted for r in rounds) / clock


@pytest.mark.parametrize("acceptance", [0.0, 0.4, 0.7])
@pytest.mark.parametrize("prompt", [10, 200, 800])
def test_a_slow_prefill_makes_no_loss(target, prompt, acceptance):
    assert priced_rounds(target, with_catch_up(0.1), prompt, acceptance, 200)[1] > 0.97


def test_a_prefill_is_paid_for_once_the_answer_is_long_enough_to_repay_it(target):
    def first_draft(prompt, tokens):
        rounds, _ = priced_rounds(target, with_catch_up(0.05), prompt, 0.9, tokens)
        return next((r.context - prompt for r in rounds if r.width), None)

    assert first_draft(20, 100) == 0 < first_draft(300, 400) < 100
    assert first_draft(300, 40) is None
