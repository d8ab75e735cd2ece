"""Runs a gate over a trace, with the engine's calls and a clock that a cost table drives."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any

from specdec.costs import CostTable
from specdec.engine import Candidate, Gate, Round, Situation
from specdec.engine.gating import Watch, choose, with_hooks
from specdec.engine.proposal import Proposal
from specdec.errors import SpecdecError
from specdec.traces.oracle import oracle_ms
from specdec.traces.store import Output, Trace

NOTHING = Proposal()


def replay(
    trace: Trace, gate: Gate, costs: CostTable | str | os.PathLike[str] | None = None
) -> "Replay":
    """What `gate` would have done, one sequence at a time. By default on the trace's own costs."""
    if gate.width > trace.about.width:
        raise SpecdecError(
            f"The trace's drafts are {trace.about.width} tokens deep, but the gate may ask for "
            f"{gate.width}. Lower gate.width, or trace again with that gate.width."
        )
    if not any(output.drafts for output in trace.outputs):
        raise SpecdecError("The trace has no output of two or more tokens. Trace longer answers.")
    table = CostTable.load(costs) if isinstance(costs, str | os.PathLike) else costs or trace.costs
    return Replay(trace, gate, table)


@dataclass
class Replay:
    trace: Trace
    gate: Gate
    costs: CostTable

    def __post_init__(self) -> None:
        about, own = self.trace.about, self.trace.costs
        if self.costs.key != own.key:
            self.costs = self.costs.as_foreign()
        self.costs = costs = self.costs.with_drafter(about.drafter_key, lambda: own)
        self._prices, scale = costs.prices(about.drafter_key), costs.step_ms / own.step_ms
        self._row_ms = 0.0 if costs.whole_rounds else about.catch_up_ms * scale
        self._gate_ms = 1000 * (scale if costs.relative else 1.0)  # for a second on this machine
        self._gate = with_hooks(self.gate)
        self.doubts = list(about.doubts)  # why the rounds may not be a live run's
        self.rounds = [list(self._rounds(output)) for output in self.trace.outputs]

    @cached_property
    def plain_ms(self) -> float:
        verify, outputs = self._prices.verify, self.trace.outputs
        return sum(verify(1, o.prompt_length + i) for o in outputs for i in range(len(o.drafts)))

    @property
    def speedup(self) -> float:
        return self.plain_ms / sum(r.total_ms for rounds in self.rounds for r in rounds)

    @cached_property
    def oracle_speedup(self) -> float:
        """Of the best possible widths, up to the trace's. Trees can beat it."""
        return self.plain_ms / sum(map(self._oracle_ms, self.trace.outputs))

    def summary(self) -> dict[str, Any]:
        about, rounds = self.trace.about, [r for rounds in self.rounds for r in rounds]
        return {
            "replayed": True,
            "drafter": about.drafter,
            "synthetic": about.synthetic,
            "tree_share": sum(r.rows > r.drafted + 1 for r in rounds) / len(rounds),
            "gate": self.gate.name,
            "costs": self.costs.kind,
            "exact": not self.doubts,
            "doubts": self.doubts,
            "speedup": self.speedup,
            "tokens_per_round": sum(r.emitted for r in rounds) / len(rounds),
            "width_zero_share": sum(not r.width for r in rounds) / len(rounds),
            "oracle_speedup": self.oracle_speedup,
            "share_of_oracle": self.speedup / self.oracle_speedup,
            "regret": 1 - self.speedup / self.oracle_speedup,
            "gate_time_share": sum(r.other_ms for r in rounds) * self.speedup / self.plain_ms,
        }

    def _rounds(self, output: Output) -> Iterator[Round]:
        gate, prices, tokens = self._gate, self._prices, output.tokens
        name = self.trace.about.drafter
        state, watch, anchor = gate.start(), Watch(), 0
        behind = output.prompt_length  # rows that the drafter has missed
        while anchor < len(output.drafts):
            context, limit = output.prompt_length + anchor, self._limit(output, anchor, gate.width)
            situation = Situation([Candidate(state, context, limit)], 0, prices, name)
            started = perf_counter()
            width, kept, draft_ms = max(0, min(int(gate.plan(situation)[0]), limit)), NOTHING, 0.0
            if width:
                draft, spine = output.drafts[anchor], output.spines[anchor]
                kept, steps = self._draft(state, watch, draft, spine, width)
                if self.costs.whole_rounds and not draft.tokens:
                    steps = 0  # such a table goes by the rows, and there is only one
                draft_ms, behind = prices.draft(steps, context) + behind * self._row_ms, 0
            else:
                behind += 1
            future = tokens[anchor + 1 : anchor + 2 + width]
            depth, accepted = kept.depth, len(kept.path(future))
            emitted, rows = future[: accepted + 1], len(kept.tokens) + 1
            notes = watch.settle(gate, state, depth, accepted, emitted)
            gate_ms = (perf_counter() - started) * self._gate_ms
            times = draft_ms, prices.verify(rows, context), gate_ms
            yield Round(width, depth, rows, accepted, len(emitted), context, *times, notes)
            anchor += len(emitted)

    def _draft(
        self, state: Any, watch: Watch, draft: Proposal, spine: Proposal, width: int
    ) -> tuple[Proposal, int]:
        """The part that is verified, and the depth that the drafter is paid for."""
        gate, about = self._gate, self.trace.about
        nodes, beam = gate.tree(state) if about.takes_trees else (0, 1)
        if about.asks:
            asked = range(1, min(width, len(spine.tokens)))
            width = next(
                (n for n in asked if not gate.goes_on(state, spine.head(n).features)), width
            )
        watch.start(gate, state, spine.tokens[:width])
        if not nodes or draft.parents is None:
            return choose(gate, state, spine.head(width), 0), width
        if beam > 1 and (doubt := "the trace continues only the first choices") not in self.doubts:
            self.doubts.append(doubt)
        return choose(gate, state, draft.within(width), nodes), width

    def _limit(self, output: Output, anchor: int, cap: int) -> int:
        return min(cap, output.most_tokens - anchor - 2)

    def _oracle_ms(self, output: Output) -> float:
        width, anchors = self.trace.about.width, range(len(output.drafts))
        spines = output.spines
        runs = [len(spines[i].path(output.tokens[i + 1 : i + 1 + width])) for i in anchors]
        limits = [self._limit(output, anchor, width) for anchor in anchors]
        plain = oracle_ms(runs, [0] * len(runs), output.prompt_length, self._prices)
        drafting = oracle_ms(runs, limits, output.prompt_length, self._prices)
        return min(plain, drafting + output.prompt_length * self._row_ms)
