"""The width with the most expected tokens for the time."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from specdec.errors import check_integer
from specdec.gates.budget import Budget
from specdec.gates.estimate import Estimate
from specdec.gates.history import Answer, History
from specdec.gates.static import StaticEstimate, static_prices
from specdec.speculation import MAX_BEAM, MAX_WIDTH, Candidate, Features, Gate, Prices, Situation
from specdec.speculation.draft import first_choices

FIRST_PROBE, LAST_PROBE = 4, 32  # plain steps between probes
CONTEXT_STEP = 64  # a sequence's prices are looked up again after this many tokens
IDLE_SHARE = 0.02  # catching up may add this share to plain steps' time, even with no gain
# A drafter of a lower acceptance in earlier answers is probed less, and catches up for less.
USELESS, USELESS_SHARE = 0.1, 0.004
MAX_MEMORY = 1024  # answers, all of which are gone through when one ends


@dataclass(slots=True)
class State:
    estimate: Estimate
    history: History  # as it was when the sequence started
    budget: Budget | None = None
    idle: int = 0  # rounds since the last draft was judged
    first_context: int | None = None
    patience: int = FIRST_PROBE
    idle_share: float = IDLE_SHARE
    reports: bool = False  # whether the drafter has given its confidence
    asks: bool = False  # whether it has given that between its steps
    static: StaticEstimate | None = None  # set once the drafter has given a static draft

    # Set for each round:
    probing: bool = False
    priced: bool = False  # whether the budget decides where the draft stops and what is verified
    confidences: Sequence[float] = ()  # the first choices', once there is a draft


class CostGate(Gate):
    """Prices every width, 0 included, from the cost table and the acceptance so far.

    When one sequence decodes alone, a drafter's confidence decides where its draft stops and which
    of its tokens are verified, in a tree of up to `nodes` if rows are cheap enough. At width 0 it
    now and then drafts a token that it does not verify, to see whether the drafter has improved.
    It leaves a drafter idle whose prefill, or whose catching up, would cost more than it saves.
    From its last `memory` answers it learns how long answers are, and what acceptance to expect.
    A static draft runs at the gate's full width while it repays all its rows, and is else idle.
    """

    needs_prices = True

    def __init__(self, width: int = 8, nodes: int = 31, beam: int = 1, memory: int = 64) -> None:
        super().__init__(width)
        check_integer("gate.nodes", nodes, 0, MAX_WIDTH)
        check_integer("gate.beam", beam, 1, MAX_BEAM)
        check_integer("gate.memory", memory, 0, MAX_MEMORY)
        self._nodes, self._beam, self._memory = nodes, beam, memory
        self._history = History()

    @property
    def name(self) -> str:
        return "cost" if self._nodes else "cost, chains"

    def state_dict(self) -> dict[str, Any]:
        answers = self._history.answers
        return {"answers": answers} if answers else {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._history = History(Answer(*answer) for answer in saved.get("answers", ()))

    def start(self) -> State:
        prior = self._history.prior
        state = State(Estimate(self.width, prior), self._history)
        if prior.acceptance < USELESS:
            state.patience, state.idle_share = LAST_PROBE, USELESS_SHARE
        return state

    def on_end(self, state: State, prompt: int, length: int, is_whole: bool) -> None:
        estimate = state.estimate
        answer = Answer(prompt, length, is_whole, estimate.tried, estimate.right, estimate.odds)
        self._history = History(deque([*self._history.answers, answer], maxlen=self._memory))

    def plan(self, situation: Situation) -> list[int]:
        candidates, prices = situation.candidates, situation.prices
        if prices is None:
            raise ValueError("The cost gate needs prices.")
        if len(candidates) == 1 and not situation.prompt_rows and not candidates[0].state.static:
            return [self._plan_alone(candidates[0], prices)]
        if any(candidate.state.static for candidate in candidates):
            return self._plan_static(situation, prices)
        states: list[State] = [candidate.state for candidate in candidates]
        probs: list[Sequence[float]] = [state.estimate.probs for state in states]
        widths, step, saving = best_widths(situation, probs)
        able = [_repays_catching_up(candidate, prices, step, saving) for candidate in candidates]
        if not all(able):
            probs = [path if is_able else [] for path, is_able in zip(probs, able, strict=True)]
            widths = best_widths(situation, probs).widths
        each = zip(widths, states, able, strict=True)
        due = [is_able and not width and s.idle >= s.patience for width, s, is_able in each]
        perfect = [[1.0] * self.width] * len(states)
        hopeful = any(due) and any(best_widths(situation, perfect).widths)
        for state, probe in zip(states, due, strict=True):
            state.probing, state.priced = probe and hopeful, False
        return [1 if s.probing else width for width, s in zip(widths, states, strict=True)]

    def _plan_alone(self, candidate: Candidate, prices: Prices) -> int:
        state, (budget, width) = candidate.state, self._budget(candidate, prices)
        if not _repays_catching_up(candidate, prices, budget.step, budget.saving):
            state.priced = state.probing = False
            return 0
        state.priced = width > 0 or (state.reports and budget.drafts_for_free and budget.could_pay)
        state.probing = not state.priced and budget.could_pay and state.idle >= state.patience
        if state.priced and state.reports:
            return candidate.limit if state.asks else max(width, budget.worth_a_look())
        return 1 if state.probing else width

    def _plan_static(self, situation: Situation, prices: Prices) -> list[int]:
        candidates = situation.candidates
        static = [candidate for candidate in candidates if candidate.state.static]
        others = [candidate for candidate in candidates if not candidate.state.static]
        rest = replace(
            situation, candidates=others, prompt_rows=situation.prompt_rows + len(static)
        )
        widths = iter(self.plan(rest) if others else ())
        step, row_ms = static_prices(situation, [c.state.static for c in static], self.width)

        def width(candidate: Candidate) -> int:
            state, estimate = candidate.state, candidate.state.static
            state.priced = state.probing = False
            saving = max(0.0, estimate.saving(step, row_ms))
            is_due = saving or estimate.is_worth_a_try(step, row_ms, state.idle_share)
            is_able = is_due and _repays_catching_up(candidate, prices, step, saving)
            return candidate.limit if is_able else 0

        return [width(c) if c.state.static else next(widths) for c in candidates]

    def _budget(self, candidate: Candidate, prices: Prices) -> tuple[Budget, int]:
        """For the sequence alone, with its best width."""
        state, context = candidate.state, candidate.context // CONTEXT_STEP * CONTEXT_STEP
        budget = state.budget
        if budget is None or budget.context != context or budget.prices is not prices:
            budget = state.budget = Budget(prices, context, self.width, self._nodes)
        return budget, budget.plan(state.estimate.probs[: max(0, candidate.limit)])

    def tree(self, state: State) -> tuple[int, int]:
        branches = self._nodes and state.priced and state.reports and state.budget
        return self._nodes if branches and branches.has_room_for_branches() else 0, self._beam

    def goes_on(self, state: State, features: Features) -> bool:
        if "confidence" not in features:
            return True
        state.asks = True
        if not (state.priced and state.budget):
            return True
        return state.budget.worth_more(state.estimate.path_probs(features["confidence"], None))

    def keep(self, state: State, drafted: int, features: Features) -> int:
        confidences, parents = features.get("confidence", ()), features.get("parent")
        if drafted or parents is not None:
            main = first_choices(parents) if parents and confidences else range(len(confidences))
            state.confidences = [confidences[node] for node in main]
        if not drafted and state.budget and state.budget.charges_for_empty_drafts:
            self.review(state, 1, 0)  # as costly as a miss
        state.reports = state.reports or len(confidences) > 0
        if state.priced and state.budget and len(confidences):
            return state.budget.best_count(state.estimate.path_probs(confidences, parents))
        return 0 if state.probing else drafted

    def admits(self, state: State, rows: int, depth: int) -> bool:
        if state.static:
            state.static.expect(rows, depth)
            return True
        # This round was planned as a chain's, so the rows have yet to be priced.
        state.static = estimate = StaticEstimate(rows, self.width)
        if not (state.priced and (budget := state.budget)):
            return False
        cost = budget.prices.verify(1 + rows, budget.context) - budget.step
        if admitted := estimate.accepted * budget.step > cost:
            estimate.expect(rows, depth)
        return admitted

    def observe(self, state: State, drafted: int, accepted: int) -> None:
        if state.static:
            state.static.learn(accepted)
        if not drafted:
            state.idle += 1

    def review(self, state: State, tried: int, right: int) -> None:
        # A probe that succeeds suggests that the text has changed, so it outweighs an old verdict.
        age = 1 + 2 * state.idle if right and state.probing else 1
        state.estimate.learn(tried, right, state.confidences, age)
        if right:
            state.patience, state.idle_share = FIRST_PROBE, IDLE_SHARE
        elif state.probing:
            state.patience = min(2 * state.patience, LAST_PROBE)
        state.idle, state.confidences = 0, ()

    def notes(self, state: State) -> dict[str, float]:
        return {"acceptance": state.estimate.acceptance}


def _repays_catching_up(candidate: Candidate, prices: Prices, step: float, saving: float) -> bool:
    """Whether the rest of the answer should save the time to read what the drafter missed.

    A token takes `step` milliseconds plainly, and `saving` less with drafts.
    """
    state = candidate.state
    state.first_context = state.first_context or candidate.context
    if not (candidate.behind and (ms := prices.catch_up(candidate.behind))):
        return True
    emitted = candidate.context - state.first_context
    ms -= state.idle_share * step * min(candidate.behind, emitted)
    if ms <= 0 or ms > saving * candidate.room:  # the answer's length cannot matter
        return ms <= 0
    return ms <= saving * state.history.tokens_to_come(state.first_context, emitted, candidate.room)


class BatchPlan(NamedTuple):
    widths: list[int]
    step: float  # milliseconds for each token, with no drafts
    saving: float  # milliseconds saved on each token, at these widths


def best_widths(situation: Situation, probs: Sequence[Sequence[float]]) -> BatchPlan:
    """From each sequence's probabilities by position, maximises a batch's tokens over its time.

    Ties go to fewer rows. Draft rows are added in the order of their path probabilities, and
    every count of them is priced, since a cost curve may have steps and dips.
    """
    candidates, prices = situation.candidates, situation.prices
    assert prices is not None
    context = sum(candidate.context for candidate in candidates) // len(candidates)
    draft_rows = sorted(
        (-path_prob, depth, i)
        for i, (candidate, path) in enumerate(zip(candidates, probs, strict=True))
        for depth, path_prob in enumerate(accumulate(path[: max(0, candidate.limit)], mul), start=1)
    )

    def step_ms(depth: int, sequences: int) -> float:
        if not sequences:
            return 0.0
        return prices.draft(depth, context, sequences) - prices.draft(depth - 1, context, sequences)

    widths = [0] * len(candidates)
    reaching: Counter[int] = Counter()  # sequences that draft to each depth
    rows = len(candidates) + situation.prompt_rows
    tokens, draft_ms = float(len(candidates)), 0.0
    # A prompt's rows must be run anyway. Counted here, they would make any draft look cheap.
    plain_ms = prices.verify(len(candidates), context)
    prompt_ms = max(0.0, prices.verify(rows, context) - plain_ms)
    best, best_rate = list(widths), tokens / (prices.verify(rows, context) - prompt_ms)
    step = 1 / best_rate
    for negative_chance, depth, i in draft_rows:
        widths[i], rows, tokens = depth, rows + 1, tokens - negative_chance
        reaching[depth] += 1
        draft_ms += step_ms(depth, reaching[depth]) - step_ms(depth, reaching[depth] - 1)
        verify_ms = prices.verify(rows, context) - prompt_ms
        rate = tokens / (draft_ms + (max(verify_ms, plain_ms) if prompt_ms else verify_ms))
        if rate > best_rate:
            best, best_rate = list(widths), rate
    return BatchPlan(best, step, step - 1 / best_rate)
