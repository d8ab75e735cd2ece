"""The gate of mlx-bun, as a baseline: one width for the batch, from the cost of whole rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from specdec.errors import SpecdecError, check_integer, check_number
from specdec.speculation import MAX_WIDTH, Features, Gate, Situation

PRIOR, PRIOR_ACCEPTED, PRIOR_REJECTED = 0.9, 4.5, 0.5
MARGIN = 1.03  # it drafts only if the expected speed-up is above this
FIRST_PROBE, LAST_PROBE = 8, 32  # idle steps before a probe
CAPS = {"mtp": 4, "dflash2": 7}


@dataclass
class Counts:
    accepted: list[float]  # by draft position
    rejected: list[float]
    cap: int
    idle: int = 0  # steps since the last draft or probe
    wait: int = FIRST_PROBE
    width: int = 0
    probing: bool = False
    extra_rows: int = 0  # the last static draft's rows, beyond a chain's of its depth
    verified: bool = False  # whether the last round had a draft in its pass


class ReferenceGate(Gate):
    """`caps` lowers `width` for the drafters that it names."""

    needs_prices = True

    def __init__(
        self,
        width: int = 7,
        decay: float = 0.95,
        idle_decay: float = 0.93,
        probe_depth: int = 1,
        caps: Mapping[str, int] = CAPS,
    ) -> None:
        super().__init__(width)
        check_number("gate.decay", decay, 0, 1)
        check_number("gate.idle_decay", idle_decay, 0, 1)
        check_integer("gate.probe_depth", probe_depth, 0, MAX_WIDTH)
        if not isinstance(caps, Mapping):
            raise SpecdecError("gate.caps must map drafters to widths, as in gate.caps.mtp=4.")
        for name, cap in caps.items():
            check_integer(f"gate.caps.{name}", cap, 0, MAX_WIDTH)
        self._decay, self._idle_decay = decay, idle_decay
        self._probe_depth, self._caps = probe_depth, dict(caps)

    @property
    def name(self) -> str:
        return "reference"

    def start(self) -> Counts:
        return Counts([PRIOR_ACCEPTED] * self.width, [PRIOR_REJECTED] * self.width, self.width)

    def rates(self, situation: Situation) -> list[float]:
        """The expected speed-up at each width from 1."""
        candidates, prices = situation.candidates, situation.prices
        assert prices is not None
        batch, context = len(candidates), max(candidate.context for candidate in candidates)
        extra_rows = sum(candidate.state.extra_rows for candidate in candidates)

        def cost(width: int) -> float:
            rows = batch * (width + 1) + (extra_rows if width else 0)
            if prices.whole_rounds:  # then the rows alone set the price
                return prices.verify(rows, context) + prices.draft(rows - 1, context)
            return prices.verify(rows, context) + prices.draft(width, context, batch)

        widest = min(self._cap(situation), max(candidate.limit for candidate in candidates))
        rates, path_prob, tokens, plain = [], 1.0, 1.0, cost(0)
        for width, alpha in enumerate(alphas([c.state for c in candidates])[:widest], start=1):
            path_prob *= alpha
            tokens += path_prob
            rates.append(tokens * plain / cost(width))
        return rates

    def plan(self, situation: Situation) -> list[int]:
        rates, cap = self.rates(situation), self._cap(situation)
        width = 1 + rates.index(max(rates)) if rates and max(rates) > MARGIN else 0
        states: list[Counts] = [candidate.state for candidate in situation.candidates]
        for state in states:
            state.cap, state.width = cap, width
            state.probing = not width and state.idle >= state.wait
            if width:
                state.idle, state.wait = 0, FIRST_PROBE
            elif state.probing:
                state.idle, state.wait = 0, min(2 * state.wait, LAST_PROBE)
        return [min(self._probe_depth, cap) if state.probing else width for state in states]

    def keep(self, state: Counts, drafted: int, features: Features) -> int:
        return 0 if state.probing else drafted

    def admits(self, state: Counts, rows: int, depth: int) -> bool:
        state.extra_rows = rows - depth
        return not state.probing

    def observe(self, state: Counts, drafted: int, accepted: int) -> None:
        if drafted:
            self._count(state, drafted, accepted)
        elif not state.width:
            state.idle += 1
            state.accepted = [count * self._idle_decay for count in state.accepted]
            state.rejected = [count * self._idle_decay for count in state.rejected]
        state.verified = drafted > 0

    def review(self, state: Counts, tried: int, right: int) -> None:
        if not state.verified:  # a probe
            self._count(state, tried, right)

    def _cap(self, situation: Situation) -> int:
        return min(self.width, self._caps.get(situation.drafter, self.width))

    def _count(self, state: Counts, drafted: int, accepted: int) -> None:
        for i in range(state.cap if accepted == drafted else drafted):
            state.accepted[i] = self._decay * state.accepted[i] + (i < accepted)
            state.rejected[i] = self._decay * state.rejected[i] + (i == accepted < drafted)


def alphas(states: Sequence[Counts]) -> list[float]:
    """Each position's chance of being accepted if the earlier ones are, over the whole batch."""
    accepted, rejected = states[0].accepted, states[0].rejected
    if len(states) > 1:
        accepted = list(map(fmean, zip(*(state.accepted for state in states), strict=True)))
        rejected = list(map(fmean, zip(*(state.rejected for state in states), strict=True)))
    found, alpha = [], PRIOR
    for a, r in zip(accepted, rejected, strict=True):
        found.append(alpha := (a + alpha) / (a + r + 1))
    return found
