"""The drafter's and the gate's side of a round."""

import logging
from dataclasses import replace
from functools import partial

import mlx.core as mx

from specdec.engine.drafter import Draft, DraftContext, Drafter, read_draft
from specdec.engine.entries import Entry
from specdec.engine.gate import Candidate, Gate, Prices, Situation
from specdec.engine.gating import choose, with_hooks
from specdec.engine.sequence import Decoding
from specdec.errors import SpecdecError
from specdec.sampling import DraftSampler, Rule
from specdec.target import Output, Tap, Target

log = logging.getLogger(__name__)


class NoDrafting:
    """Plain decoding: every width stays 0."""

    taps: tuple[Tap, ...] = ()

    def plan(self, sequences: list[Decoding], prompt_rows: int = 0) -> None:
        """Sets each sequence's `width` for its next round."""

    def draft(self, entries: list[Entry]) -> None:
        """Adds a draft to each entry that has a width."""

    def observe(self, entry: Entry, output: Output) -> None:
        """Notes the outcome of an entry whose `kept` rows were committed."""


class Drafting(NoDrafting):
    def __init__(
        self, target: Target, drafter: Drafter, gate: Gate | None, prices: Prices | None, rule: Rule
    ) -> None:
        if gate is None or (gate.needs_prices and prices is None):
            raise SpecdecError("A drafter needs a gate, and a cost gate needs prices.")
        drafter.attach(target)
        target.check_taps(drafter.taps)
        self.taps = drafter.taps
        self._drafter, self._gate, self._prices = drafter, with_hooks(gate), prices
        self._vocab_size, self._packs = target.vocab_size, target.network.tuned
        self._target, self._rule, self._said_chains = target, rule, False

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
        name = self._drafter.name
        if self._packs:
            widths = self._gate.plan(Situation(candidates, prompt_rows, self._prices, name))
        else:  # each sequence pays for a pass of its own
            widths = [self._gate.plan(Situation([c], 0, self._prices, name))[0] for c in candidates]
        for sequence, candidate, width in zip(sequences, candidates, widths, strict=True):
            sequence.width = max(0, min(int(width), candidate.limit))

    def draft(self, entries: list[Entry]) -> None:
        entries = [entry for entry in entries if entry.width]
        if not entries:
            return
        states = [self._catch_up(entry.sequence) for entry in entries]
        widths = [entry.width for entry in entries]
        nodes, beams = zip(*(self._tree(entry.sequence) for entry in entries), strict=True)
        if any(nodes):
            drafts = self._drafter.propose_trees(states, widths, beams)
        else:
            drafts = self._drafter.propose_batch(states, widths)
        mx.eval([(draft.tokens, dict(draft.features)) for draft in drafts])
        for entry, draft, most in zip(entries, drafts, nodes, strict=True):
            self._choose_rows(entry, draft, most)

    def observe(self, entry: Entry, output: Output) -> None:
        sequence, kept = entry.sequence, entry.kept
        rows = slice(len(kept)) if kept[-1] == len(kept) - 1 else mx.array(list(kept))
        taps = {tap: states[rows] for tap, states in output.taps.items()}
        sequence.unreported.append((slice(entry.context, entry.context + len(kept)), taps))
        if not entry.is_prompt:
            outcome = entry.draft.depth, len(entry.accepted), entry.emitted
            entry.notes.update(sequence.watch.settle(self._gate, sequence.gate_state, *outcome))

    def _tree(self, sequence: Decoding) -> tuple[int, int]:
        nodes, beam = self._gate.tree(sequence.gate_state)
        draws_apart = sequence.draft_sampler is not sequence.sampler
        if not nodes or (self._target.takes_trees and not draws_apart):
            return nodes, beam
        if not self._said_chains:
            cause = f"accept={self._rule.name}" if draws_apart else self._target.name
            log.warning("%s verifies no trees, so the drafts are chains.", cause)
            self._said_chains = True
        return 0, 1

    def _choose_rows(self, entry: Entry, draft: Draft, nodes: int) -> None:
        sequence, proposal = entry.sequence, read_draft(draft, entry.width, self._vocab_size)
        spine, laws = proposal.spine(), []
        if isinstance(sampler := sequence.draft_sampler, DraftSampler):
            laws = sampler.take_laws(len(spine.tokens) if draft.drawn else 0)
            laws = [] if any(len(law) > self._vocab_size for law in laws) else laws
        sequence.watch.start(self._gate, sequence.gate_state, spine.tokens)
        entry.draft = kept = choose(
            self._gate, sequence.gate_state, proposal if nodes else spine, nodes, blind=bool(laws)
        )
        entry.laws = laws[: len(kept.tokens)]
        parents = kept.parents and [-1, *(parent + 1 for parent in kept.parents)]
        entry.rows = replace(
            entry.rows, tokens=[sequence.tokens[-1], *kept.tokens], parents=parents or None
        )

    def _catch_up(self, sequence: Decoding) -> object:
        """Waits until a draft is wanted, so an idle drafter costs nothing, and all its work is
        timed as drafting."""
        if not sequence.drafter_started:
            # Each question costs a wait, so only a gate with its own answer is asked.
            asks = getattr(self._gate.goes_on, "__func__", None) is not Gate.goes_on
            if self._rule.uses_laws and not sequence.sampler.is_greedy:
                sequence.draft_sampler = DraftSampler(sequence.sampler, sequence.tokens)
            context = DraftContext(
                sequence.tokens,
                len(sequence.request.prompt),
                sequence.draft_sampler,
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
