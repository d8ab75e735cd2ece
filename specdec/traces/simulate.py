"""Runs a gate over a trace, with the engine's calls and a clock that a cost table drives."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from time import perf_counter
from typing import Any

import pandas as pd

from specdec.analysis.metrics import output_counts, tokens_per_round, tree_nodes, width_zero_share
from specdec.analysis.settings import gate_as_run
from specdec.costs import CostTable
from specdec.engine import Round
from specdec.errors import SpecdecError
from specdec.gates import FixedGate
from specdec.runs.writer import round_rows
from specdec.speculation import Branching, Gate, Speculator, restoring
from specdec.speculation.speculator import NO_DRAFT
from specdec.traces.oracle import oracle_ms
from specdec.traces.sequence import TOO_OLD, TracedSequence, traced_drafts
from specdec.traces.sources import find_sources, model_mismatch
from specdec.traces.store import Trace, TracedOutput


def replay(
    trace: Trace, gate: Gate, costs: CostTable | str | os.PathLike[str] | None = None
) -> "Replay":
    """What `gate` would have done, one sequence at a time. By default on the trace's own costs.

    The gate keeps nothing that it learns here.
    """
    if missing := set(gate.needs_features) - set(trace.about.features):
        raise SpecdecError(TOO_OLD.format(f"the drafter's {min(missing)}"))
    if gate.width > trace.about.width:
        raise SpecdecError(
            f"The trace's drafts are {trace.about.width} tokens deep, but the gate may ask for "
            f"{gate.width}. Lower gate.width, or trace again with that gate.width."
        )
    if gate.branching != Branching() and (trace.about.branches or trace.about.takes_beam):
        raise SpecdecError(f"The gate {gate.name} grows other trees than a trace has. Use `run`.")
    if refusal := trace.about.refusal:
        raise SpecdecError(refusal)
    if not any(output.drafts for output in trace.outputs):
        raise SpecdecError("The trace has no output of two or more tokens. Trace longer answers.")
    table = CostTable.load(costs) if isinstance(costs, str | os.PathLike) else costs or trace.costs
    return Replay(trace, gate, table)


@dataclass
class Replay:
    """The result of `replay`: a `trace` played through a `gate`, with the times of `costs`.

    `rounds` has a list of `Round` for each of the trace's outputs.
    """

    trace: Trace
    gate: Gate
    costs: CostTable

    def __post_init__(self) -> None:
        about, traced = self.trace.about, self.trace.costs
        if self.costs.key != traced.key:
            self.costs = self.costs.as_foreign()
        self.sources = find_sources(self.trace, self.costs)  # which parts were measured
        self.mismatch = model_mismatch(self.trace, self.costs)
        self.costs = costs = self.costs.with_drafter(about.drafter_key, lambda: traced)
        self._prices, scale = costs.prices(about.drafter_key), costs.step_ms / traced.step_ms
        self._row_ms = 0.0 if costs.whole_rounds else about.catch_up_ms * scale
        self._round_ms = 0.0 if costs.kind != "measured" else about.round_ms
        self._gate_ms = 1000 * (scale if costs.relative else 1.0)  # for a second on this machine
        self._speculator = Speculator(self.gate, traced_drafts, about.drafter, self._prices)
        self.doubts = list(about.doubts)  # why the rounds may not be a live run's
        # A gate that learns must meet the outputs as a run does: a conversation at a time.
        outputs, conversations = self.trace.outputs, defaultdict(list)
        for index, output in enumerate(outputs):
            conversations[output.prompt_id].append(index)
        with restoring(self.gate):
            rounds = {i: list(self._rounds(outputs[i])) for i in chain(*conversations.values())}
        self.rounds = [rounds[index] for index in range(len(outputs))]

    @cached_property
    def plain_ms(self) -> float:
        """The time that plain decoding would take for all the outputs."""
        verify, outputs = self._prices.verify, self.trace.outputs
        return sum(verify(1, o.prompt_length + i) for o in outputs for i in range(len(o.drafts)))

    @property
    def speedup(self) -> float:
        """Plain decoding's time, divided by the time under this gate."""
        return self.plain_ms / sum(r.total_ms for rounds in self.rounds for r in rounds)

    @cached_property
    def oracle_speedup(self) -> float:
        """Of the best possible widths, up to the trace's. Trees can beat it."""
        return self.plain_ms / sum(map(self._oracle_ms, self.trace.outputs))

    @property
    def best_fixed(self) -> tuple[float, int]:
        """The speed-up and the width of the best fixed chain, of every width that the trace has."""
        trace = self.trace
        known, key = trace.best_fixed, repr([self.costs, trace.about, *map(id, trace.outputs)])
        if key not in known:
            gates = map(FixedGate, range(trace.about.width + 1))
            speedups = [Replay(trace, gate, self.costs).speedup for gate in gates]
            known[key] = max(speedups), speedups.index(max(speedups))
        return known[key]

    @cached_property
    def round_rows(self) -> list[dict[str, Any]]:
        """The rows of rounds.parquet."""
        pairs = zip(self.trace.outputs, self.rounds, strict=True)
        return [row for o, rounds in pairs for row in round_rows(o.prompt_id, o.turn, rounds)]

    def summary(self) -> dict[str, Any]:
        """The contents of a replay's summary.json, which docs/replay.md describes."""
        about, rounds = self.trace.about, pd.DataFrame(self.round_rows)
        best_speedup, best_width = self.best_fixed
        return {
            "replayed": True,
            "drafter": about.drafter,
            "synthetic": about.synthetic,
            "tree_share": float((tree_nodes(rounds) > 0).mean()),
            "gate": gate_as_run(self.gate.name, self.gate.tree(self.gate.start())[0], rounds),
            "costs": self.costs.kind,
            "sources": self.sources,
            "mismatch": self.mismatch,
            "exact": not self.doubts,
            "doubts": self.doubts,
            "speedup": self.speedup,
            "tokens_per_round": tokens_per_round(output_counts(rounds)),
            "width_zero_share": width_zero_share(rounds),
            "best_fixed_speedup": best_speedup,
            "best_fixed_width": best_width,
            "oracle_speedup": self.oracle_speedup,
            "share_of_oracle": self.speedup / self.oracle_speedup,
            "regret": 1 - self.speedup / self.oracle_speedup,
            "gate_time_share": float(rounds.other_ms.sum()) * self.speedup / self.plain_ms,
        }

    def _rounds(self, output: TracedOutput) -> Iterator[Round]:
        if not output.drafts:
            return  # the engine starts no gate for an answer that ends at its first token
        speculator, prices, tokens = self._speculator, self._prices, output.tokens
        sequence = TracedSequence(output, self.trace.about)
        sequence.goes_on = speculator.start(sequence)
        behind = output.prompt_length  # rows that the drafter has missed
        while (anchor := sequence.anchor) < len(output.drafts):
            context, started = sequence.cache_length, perf_counter()
            speculator.plan([sequence])
            width, kept = speculator.width(sequence), NO_DRAFT
            if width:
                kept = speculator.draft([sequence])[sequence]
            future = tokens[anchor + 1 : anchor + 2 + width]
            accepted = len(kept.path(future))
            emitted, rows = future[: accepted + 1], len(kept.tokens) + 1
            notes = speculator.settle(sequence, emitted)
            gate_ms = (perf_counter() - started) * self._gate_ms

            steps = sequence.steps if width else 0
            draft_ms = self._catch_up_ms(behind) if steps else 0.0
            draft_ms += self._round_ms if width else 0.0
            behind = 0 if steps else behind + len(emitted)
            # A table of whole rounds goes by the rows, so an empty draft costs nothing on it.
            if steps and (output.drafts[anchor].tokens or not prices.whole_rounds):
                draft_ms += prices.draft(steps, context)
            times = draft_ms, prices.verify(rows, context), gate_ms
            yield Round(width, kept.depth, rows, accepted, len(emitted), context, *times, notes)
            sequence.anchor += len(emitted)
        speculator.end(
            sequence, output.prompt_length, len(tokens), len(tokens) < output.most_tokens
        )

    def _catch_up_ms(self, rows: int) -> float:
        """By the table, or if that has no such price, at the rate that the trace timed."""
        return self._prices.catch_up(rows) or rows * self._row_ms

    def _oracle_ms(self, output: TracedOutput) -> float:
        width, anchors = self.trace.about.width, range(len(output.drafts))
        chains = output.main_paths
        runs = [len(chains[i].path(output.tokens[i + 1 : i + 1 + width])) for i in anchors]
        limits = [min(width, output.max_width(anchor)) for anchor in anchors]
        # A mix that spared its last part has paid neither for drafting nor for the prompt.
        spared = {anchor for anchor in anchors if chains[anchor].is_spared}
        free = [limit if anchor in spared else 0 for anchor, limit in enumerate(limits)]
        idle = oracle_ms(runs, free, output.prompt_length, self._prices, spared)
        drafting = oracle_ms(runs, limits, output.prompt_length, self._prices, spared)
        return min(idle, drafting + self._catch_up_ms(output.prompt_length))
