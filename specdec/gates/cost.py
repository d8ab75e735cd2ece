"""The width with the most expected tokens for the time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from specdec.engine import Features, Gate, Situation
from specdec.gates.confidence import Budget, Calibration

PRIOR, PRIOR_WEIGHT = 0.7, 4.0  # the acceptance assumed at first, and in how many trials
DECAY = 0.95  # a round's weight after each later round that drafts
FIRST_PROBE, LAST_PROBE = 4, 32  # plain steps between probes


@dataclass
class Estimate:
    """The chance that a draft token is accepted, given that those before it were.

    A round's trials end at its first rejection. A draft that is accepted whole therefore adds no
    failure, and the estimate does not depend on the width.
    """

    accepted: float = 0.0
    rejected: float = 0.0
    idle: int = 0  # rounds since the last draft
    patience: int = FIRST_PROBE

    calibration: Calibration = field(default_factory=Calibration)
    confidences: Sequence[float] = ()  # of this round's draft, with any part that was cut off
    budget: Budget | None = None  # this round's, if confidence is to shape it
    reports: bool = False  # whether the drafter has given its confidence,
    asks: bool = False  # and done so between its steps

    @property
    def acceptance(self) -> float:
        trials = self.accepted + self.rejected
        return (self.accepted + PRIOR * PRIOR_WEIGHT) / (trials + PRIOR_WEIGHT)


class CostGate(Gate):
    """Prices every width, 0 included, from the cost table and the acceptance so far.

    At width 0 it learns nothing, so now and then it probes with one token, unless not even a
    perfect drafter would pay. When one sequence decodes alone, a drafter's confidence decides
    where its draft stops and how much of it is verified.
    """

    needs_prices = True

    def __init__(self, width: int = 8) -> None:
        super().__init__(width)

    @property
    def name(self) -> str:
        return "cost"

    def start(self) -> Estimate:
        return Estimate()

    def plan(self, situation: Situation) -> list[int]:
        states: list[Estimate] = [candidate.state for candidate in situation.candidates]
        widths = best_widths(situation, [state.acceptance for state in states])
        for state in states:
            state.budget = None
        due = [
            not w and state.idle >= state.patience for w, state in zip(widths, states, strict=True)
        ]
        if any(due) and any(best_widths(situation, [1.0] * len(states))):
            return [1 if probe else width for width, probe in zip(widths, due, strict=True)]
        if len(states) > 1 or situation.prompt_rows or not widths[0] or not states[0].reports:
            return widths
        (candidate,), (state,) = situation.candidates, states
        assert situation.prices is not None
        budget = Budget(situation.prices, candidate.context, candidate.limit, state.acceptance)
        state.budget = budget
        return [candidate.limit if state.asks else max(widths[0], budget.worth_a_look())]

    def goes_on(self, state: Estimate, features: Features) -> bool:
        if "confidence" not in features:
            return True
        state.asks = True
        chances = list(map(state.calibration.chance, features["confidence"]))
        return state.budget is None or state.budget.worth_more(chances)

    def keep(self, state: Estimate, drafted: int, features: Features) -> int:
        state.confidences = features.get("confidence", ())
        if not drafted or len(state.confidences) != drafted:
            state.confidences = ()
            return drafted
        state.reports = True
        chances = list(map(state.calibration.chance, state.confidences))
        return state.budget.best_count(chances) if state.budget else drafted

    def observe(self, state: Estimate, drafted: int, accepted: int) -> None:
        confidences, state.confidences = state.confidences, ()
        state.calibration.observe(confidences[:drafted], accepted)
        if accepted == drafted < len(confidences):
            # The next trial was cut off for being unlikely. To leave it out would flatter the rest.
            chance = state.calibration.chance(confidences[drafted])
            state.accepted, state.rejected = state.accepted + chance, state.rejected + 1 - chance
        if not drafted:
            state.idle += 1
            return
        # A probe that succeeds suggests that the text has changed, so it outweighs an old verdict.
        weight = DECAY ** (1 + state.idle) if accepted else DECAY
        state.accepted = state.accepted * weight + accepted
        state.rejected = state.rejected * weight + (accepted < drafted)
        if accepted:
            state.patience = FIRST_PROBE
        elif state.idle >= state.patience:
            state.patience = min(2 * state.patience, LAST_PROBE)
        state.idle = 0


def best_widths(situation: Situation, acceptances: Sequence[float]) -> list[int]:
    """Maximises the round's expected tokens over its time. Ties go to fewer rows.

    Draft rows are added in the order of their chance of being emitted, and every count of them is
    priced, since a cost curve may have steps and dips.
    """
    candidates, prices = situation.candidates, situation.prices
    if prices is None:
        raise ValueError("The cost gate needs prices.")
    context = sum(candidate.context for candidate in candidates) // len(candidates)
    draft_rows = sorted(
        (-(acceptance**depth), depth, i)
        for i, (candidate, acceptance) in enumerate(zip(candidates, acceptances, strict=True))
        for depth in range(1, candidate.limit + 1)
    )

    def step_ms(depth: int, sequences: int) -> float:
        if not sequences:
            return 0.0
        return prices.draft(depth, context, sequences) - prices.draft(depth - 1, context, sequences)

    widths = [0] * len(candidates)
    reaching: Counter[int] = Counter()  # sequences that draft to each depth
    rows = len(candidates) + situation.prompt_rows
    tokens, draft_ms = float(len(candidates)), 0.0
    best, best_rate = list(widths), tokens / prices.verify(rows, context)
    for negative_chance, depth, i in draft_rows:
        widths[i], rows, tokens = depth, rows + 1, tokens - negative_chance
        reaching[depth] += 1
        draft_ms += step_ms(depth, reaching[depth]) - step_ms(depth, reaching[depth] - 1)
        rate = tokens / (draft_ms + prices.verify(rows, context))
        if rate > best_rate:
            best, best_rate = list(widths), rate
    return best
