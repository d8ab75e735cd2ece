"""The decoding loop."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import mlx.core as mx

from specdec.engine.drafter import DraftContext, Drafter
from specdec.engine.gate import Candidate, Gate, Prices, Situation
from specdec.engine.records import Chunk, Generation, Round
from specdec.engine.sequence import Decoding, Request
from specdec.errors import SpecdecError, check_integer
from specdec.sampling import Match, find_rule
from specdec.target import Output, Rows, Target
from specdec.target.model import PREFILL_CHUNK


@dataclass
class Entry:
    """One sequence's part in a pass: a chunk of its prompt, or its anchor and a draft."""

    sequence: Decoding
    rows: Rows
    is_prompt: bool
    context: int
    width: int = 0
    draft: Sequence[int] = ()
    accepted: int = 0
    emitted: int = 0


class Decoder:
    """Decodes requests. With no drafter, or at width 0, a round is one plain step."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        gate: Gate | None = None,
        prices: Prices | None = None,
        *,
        accept: str = "match",
        batch_size: int = 1,
        prefill_chunk: int = PREFILL_CHUNK,
    ) -> None:
        check_integer("batch_size", batch_size, 1, 1024)
        check_integer("prefill_chunk", prefill_chunk, 1)
        if drafter is not None:
            if gate is None or (gate.needs_prices and prices is None):
                raise SpecdecError("A drafter needs a gate, and a cost gate needs prices.")
            drafter.attach(target)
        self.target, self.drafter, self.gate, self.prices = target, drafter, gate, prices
        self.batch_size, self.prefill_chunk = batch_size, prefill_chunk
        self._rule = find_rule(accept)
        self._taps = drafter.taps if drafter is not None else ()
        target.check_taps(self._taps)

    def generate(self, requests: Iterable[Request]) -> list[Generation]:
        """The results, in the requests' order."""
        results = {chunk.index: chunk.result for chunk in self.stream(requests) if chunk.result}
        return [results[index] for index in sorted(results)]

    def stream(self, requests: Iterable[Request]) -> Iterator[Chunk]:
        """Yields after every pass. The time that the caller takes is not counted."""
        waiting = enumerate(requests)
        active: list[Decoding] = []
        while True:
            while len(active) < self.batch_size and (item := next(waiting, None)):
                sequence = self._admit(*item)
                if sequence.finish_reason:
                    yield sequence.chunk(None)
                else:
                    active.append(sequence)
            if not active:
                return
            yield from self._round(active)
            active = [sequence for sequence in active if not sequence.finish_reason]

    def _round(self, active: list[Decoding]) -> list[Chunk]:
        started = perf_counter()
        prompts = self._prompt_entries([s for s in active if s.prefilling])
        entries = self._draft([s for s in active if not s.prefilling], prompts) + prompts
        drafted = perf_counter()

        outputs = self.target.forward([entry.rows for entry in entries], self._taps)
        verdicts = [self._judge(entry, out) for entry, out in zip(entries, outputs, strict=True)]
        mx.eval(
            [verdict.work for verdict in verdicts if verdict],
            [output.taps for output in outputs],
            [entry.rows.cache.state for entry in prompts],
        )
        verified = perf_counter()

        for entry, output, verdict in zip(entries, outputs, verdicts, strict=True):
            self._commit(entry, output, verdict)
        return self._record(
            entries, drafted - started, verified - drafted, perf_counter() - verified
        )

    def _admit(self, index: int, request: Request) -> Decoding:
        self.target.encode(request.prompt)  # refuses an empty or overlong prompt
        sequence = Decoding(self.target, request, index)
        if self.drafter is not None and self.drafter.needs_continuation:
            plain = Decoder(self.target, prefill_chunk=self.prefill_chunk)
            sequence.continuation = plain.generate([request])[0].tokens
        return sequence

    def _prompt_entries(self, sequences: list[Decoding]) -> list[Entry]:
        """A prompt is cut at the same places whatever shares its passes."""
        entries, room = [], self.prefill_chunk
        for sequence in sequences:
            rows = sequence.prompt_rows(self.prefill_chunk)
            room -= len(rows.tokens)
            if room < 0:
                break
            entries.append(Entry(sequence, rows, True, sequence.cache.length))
        return entries

    def _draft(self, sequences: list[Decoding], prompts: list[Entry]) -> list[Entry]:
        entries = [Entry(s, Rows(s.cache, s.tokens[-1:]), False, s.cache.length) for s in sequences]
        drafter, gate = self.drafter, self.gate
        if drafter is None or gate is None or not entries:
            return entries
        for sequence in sequences:
            _update_drafter(drafter, gate, sequence)

        # A round emits one token more than it accepts, so the last token is never drafted.
        candidates = [
            Candidate(s.gate_state, s.cache.length, min(gate.width, s.tokens_left - 1))
            for s in sequences
        ]
        prompt_rows = sum(len(entry.rows.tokens) for entry in prompts)
        widths = gate.plan(Situation(candidates, prompt_rows, self.prices))
        for entry, candidate, width in zip(entries, candidates, widths, strict=True):
            entry.width = max(0, min(width, candidate.limit))

        if drafting := [entry for entry in entries if entry.width]:
            drafts = drafter.propose_batch(
                [entry.sequence.drafter_state for entry in drafting],
                [entry.width for entry in drafting],
            )
            mx.eval([draft.tokens for draft in drafts])
            for entry, draft in zip(drafting, drafts, strict=True):
                entry.draft = _usable(draft.tokens, entry.width, self.target.vocab_size)
                entry.rows = replace(entry.rows, tokens=[entry.sequence.tokens[-1], *entry.draft])
        return entries

    def _judge(self, entry: Entry, output: Output) -> Match | None:
        if entry.rows.logits == 0:
            return None
        return self._rule(entry.sequence.sampler, output.logits, entry.sequence.tokens, entry.draft)

    def _commit(self, entry: Entry, output: Output, verdict: Match | None) -> None:
        sequence = entry.sequence
        emitted = sequence.emit(verdict or ())
        entry.emitted = len(emitted)
        entry.accepted = sum(a == b for a, b in zip(emitted, entry.draft, strict=False))
        kept = len(entry.rows.tokens) if entry.is_prompt else entry.emitted
        sequence.cache.commit(kept)
        if self.drafter is None or self.gate is None:
            return
        tokens = sequence.tokens[entry.context : entry.context + kept]
        sequence.unreported.append((tokens, {t: rows[:kept] for t, rows in output.taps.items()}))
        if not entry.is_prompt:
            self.gate.observe(sequence.gate_state, len(entry.draft), entry.accepted)

    def _record(
        self, entries: list[Entry], draft_s: float, verify_s: float, other_s: float
    ) -> list[Chunk]:
        """Shares out a pass's time, so that the sequences' times add up to the wall clock's."""
        rows = sum(len(entry.rows.tokens) for entry in entries)
        drafting = sum(not entry.is_prompt for entry in entries)
        chunks = []
        for entry in entries:
            sequence, share = entry.sequence, len(entry.rows.tokens) / rows
            round = None
            if entry.is_prompt:
                sequence.prefill_seconds += share * (verify_s + other_s + draft_s * (not drafting))
            else:
                round = Round(
                    width=entry.width,
                    drafted=len(entry.draft),
                    rows=len(entry.rows.tokens),
                    accepted=entry.accepted,
                    emitted=entry.emitted,
                    context=entry.context,
                    draft_ms=1000 * draft_s / drafting,
                    verify_ms=1000 * verify_s * share,
                    other_ms=1000 * other_s * share,
                )
                sequence.rounds.append(round)
            if entry.emitted:
                chunks.append(sequence.chunk(round))
        return chunks


def _update_drafter(drafter: Drafter, gate: Gate, sequence: Decoding) -> None:
    """Runs at the start of a round, so that all the drafter's work is timed as drafting."""
    if not sequence.rounds:
        context = DraftContext(
            sequence.tokens, len(sequence.request.prompt), sequence.sampler, sequence.continuation
        )
        sequence.drafter_state, sequence.gate_state = drafter.start(context), gate.start()
    for tokens, taps in sequence.unreported:
        drafter.commit(sequence.drafter_state, tokens, taps)
    sequence.unreported.clear()


def _usable(tokens: Sequence[int] | mx.array, width: int, vocab_size: int) -> list[int]:
    """A draft up to the width, or to its first id that the target could never emit."""
    ids = [int(t) for t in (tokens.tolist() if isinstance(tokens, mx.array) else tokens)][:width]
    return ids[: next((i for i, t in enumerate(ids) if not 0 <= t < vocab_size), None)]
