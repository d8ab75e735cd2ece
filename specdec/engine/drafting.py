"""The drafter's and the gate's side of a round."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from specdec.engine.drafter import DraftContext, Drafter, as_floats
from specdec.engine.entries import Entry
from specdec.engine.gate import Candidate, Gate, Prices, Situation
from specdec.engine.sequence import Decoding
from specdec.errors import SpecdecError
from specdec.target import Output, Tap, Target


class NoDrafting:
    """Plain decoding: every width stays 0."""

    taps: tuple[Tap, ...] = ()

    def plan(self, sequences: list[Decoding], prompt_rows: int = 0) -> None:
        """Sets each sequence's `width` for its next round."""

    def draft(self, entries: list[Entry]) -> None:
        """Adds a draft to each entry that has a width."""

    def observe(self, entry: Entry, output: Output, kept: int) -> None:
        """Notes the outcome of an entry whose first `kept` rows were committed."""


class Drafting(NoDrafting):
    def __init__(
        self, target: Target, drafter: Drafter, gate: Gate | None, prices: Prices | None
    ) -> None:
        if gate is None or (gate.needs_prices and prices is None):
            raise SpecdecError("A drafter needs a gate, and a cost gate needs prices.")
        drafter.attach(target)
        target.check_taps(drafter.taps)
        self.taps = drafter.taps
        self._drafter, self._gate, self._prices = drafter, gate, prices
        self._vocab_size, self._packs = target.vocab_size, target.network.tuned

    def plan(self, sequences: list[Decoding], prompt_rows: int = 0) -> None:
        if all(s.planned_at == s.cache.length for s in sequences):
            return  # a pipelined step has already asked
        for sequence in sequences:
            if sequence.planned_at is None:
                sequence.gate_state = self._gate.start()
            sequence.planned_at = sequence.cache.length
        # A round emits one token more than it accepts, so the last token is never drafted.
        candidates = [
            Candidate(s.gate_state, s.cache.length, min(self._gate.width, s.room - 1))
            for s in sequences
        ]
        if self._packs:
            widths = self._gate.plan(Situation(candidates, prompt_rows, self._prices))
        else:  # each sequence pays for a pass of its own
            widths = [self._gate.plan(Situation([c], 0, self._prices))[0] for c in candidates]
        for sequence, candidate, width in zip(sequences, candidates, widths, strict=True):
            sequence.width = max(0, min(int(width), candidate.limit))

    def draft(self, entries: list[Entry]) -> None:
        entries = [entry for entry in entries if entry.width]
        if not entries:
            return
        states = [self._catch_up(entry.sequence) for entry in entries]
        drafts = self._drafter.propose_batch(states, [entry.width for entry in entries])
        mx.eval([(draft.tokens, dict(draft.features)) for draft in drafts])
        for entry, draft in zip(entries, drafts, strict=True):
            tokens = self._usable(draft.tokens, entry.width)
            features = {k: as_floats(v)[: len(tokens)] for k, v in draft.features.items()}
            kept = self._gate.keep(entry.sequence.gate_state, len(tokens), features)
            entry.draft = tokens[: max(0, kept)]
            entry.rows = replace(entry.rows, tokens=[entry.sequence.tokens[-1], *entry.draft])

    def observe(self, entry: Entry, output: Output, kept: int) -> None:
        taps = {tap: rows[:kept] for tap, rows in output.taps.items()}
        entry.sequence.unreported.append((slice(entry.context, entry.context + kept), taps))
        if not entry.is_prompt:
            self._gate.observe(entry.sequence.gate_state, len(entry.draft), entry.accepted)

    def _catch_up(self, sequence: Decoding) -> object:
        """Waits until a draft is wanted, so an idle drafter costs nothing, and all its work is
        timed as drafting."""
        if not sequence.drafter_started:
            asks = type(self._gate).goes_on is not Gate.goes_on  # each question costs a wait
            context = DraftContext(
                sequence.tokens,
                len(sequence.request.prompt),
                sequence.sampler,
                sequence.continuation,
                partial(self._gate.goes_on, sequence.gate_state) if asks else None,
            )
            sequence.drafter_state = self._drafter.start(context)
            sequence.drafter_started = True
        if unreported := sequence.unreported:
            tokens = sequence.tokens[unreported[0][0].start : unreported[-1][0].stop]
            taps = {tap: mx.concatenate([taps[tap] for _, taps in unreported]) for tap in self.taps}
            self._drafter.commit(sequence.drafter_state, tokens, taps)
            unreported.clear()
        return sequence.drafter_state

    def _usable(self, tokens: Sequence[int] | mx.array, width: int) -> list[int]:
        """A draft up to the width, or to its first id that the target could never emit."""
        ids = np.asarray(tokens, np.int64).tolist()[:width]
        return ids[: next((i for i, t in enumerate(ids) if not 0 <= t < self._vocab_size), None)]
