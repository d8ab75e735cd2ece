"""The decoding loop."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import perf_counter

import mlx.core as mx
import numpy as np

from specdec.engine.drafter import Drafter
from specdec.engine.drafting import Drafting, NoDrafting
from specdec.engine.entries import Entry, prompt_entries, record
from specdec.engine.gate import Gate, Prices
from specdec.engine.pipeline import can_pipeline, pipelined_steps
from specdec.engine.records import Chunk, Generation
from specdec.engine.sequence import Decoding, Request
from specdec.errors import SpecdecError, check_integer
from specdec.sampling import Rule, Verdict, find_rule
from specdec.target import Output, Target
from specdec.target.model import PREFILL_CHUNK


class Decoder:
    """Decodes requests. With no drafter, or at width 0, a round is one plain step."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        gate: Gate | None = None,
        prices: Prices | None = None,
        *,
        accept: str | Rule = "match",
        batch_size: int = 1,
        prefill_chunk: int = PREFILL_CHUNK,
        observer: NoDrafting | None = None,
    ) -> None:
        """With no drafter, `observer` hears of every pass and gets the taps that it asks for."""
        check_integer("batch_size", batch_size, 1, 1024)
        check_integer("prefill_chunk", prefill_chunk, 1)
        self.target, self.drafter, self.gate = target, drafter, gate
        self.batch_size, self.prefill_chunk = batch_size, prefill_chunk
        self.rule = find_rule(accept)
        self._drafting = (
            (observer or NoDrafting())
            if drafter is None
            else Drafting(target, drafter, gate, prices, self.rule)
        )

    def generate(self, requests: Iterable[Request]) -> list[Generation]:
        """The results, in the requests' order."""
        results = {chunk.index: chunk.result for chunk in self.stream(requests) if chunk.result}
        return [results[index] for index in sorted(results)]

    def stream(self, requests: Iterable[Request]) -> Iterator[Chunk]:
        """Yields after every pass. The caller's time counts only while a step is in flight."""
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

    def _round(self, active: list[Decoding]) -> Iterable[Chunk]:
        # 1. Draft, under the gate.
        started = perf_counter()
        prompts = prompt_entries([s for s in active if s.prefilling], self.prefill_chunk)
        decoding = [s for s in active if not s.prefilling]
        self._drafting.plan(decoding, sum(len(entry.rows.tokens) for entry in prompts))
        if can_pipeline(active):
            return pipelined_steps(self.target, self._drafting, active, started)
        entries = [Entry.for_anchor(sequence) for sequence in decoding] + prompts
        self._drafting.draft(entries)
        drafted = perf_counter()

        # 2. Verify all the rows in one pass, with one wait for the device.
        outputs = self.target.forward([entry.rows for entry in entries], self._drafting.taps)
        verdicts = [self._judge(entry, out) for entry, out in zip(entries, outputs, strict=True)]
        mx.eval(
            [verdict.work for verdict in verdicts if verdict],
            [output.taps for output in outputs],
            [entry.rows.cache.state for entry in prompts],
        )
        verified = perf_counter()
        self._check_prefill(prompts, outputs[len(decoding) :])
        for sequence in active:  # those that wait for room in a pass, too
            sequence.first_token_seconds += (verified - started) * sequence.prefilling

        # 3. Accept, and commit the rows that led to an emitted token. The rest roll back.
        for entry, output, verdict in zip(entries, outputs, verdicts, strict=True):
            entry.emit(verdict or ())
            entry.notes.update(verdict.notes if verdict else {})
            entry.sequence.cache.commit(entry.kept)
            self._drafting.observe(entry, output)
        return record(entries, drafted - started, verified - drafted, perf_counter() - verified)

    def _judge(self, entry: Entry, output: Output) -> Verdict | None:
        if entry.rows.logits == 0:  # a prompt's chunk, but not its last
            return None
        sequence, draft = entry.sequence, entry.draft
        return self.rule.judge(
            sequence.sampler,
            output.logits,
            sequence.tokens,
            draft.tokens,
            draft.parents,
            entry.laws,
        )

    def _check_prefill(self, prompts: list[Entry], outputs: list[Output]) -> None:
        for entry, output in zip(prompts, outputs, strict=True):
            if entry.rows.logits and np.isnan(output.logits.astype(mx.float32)).any():
                raise SpecdecError(
                    f"{self.target.name} gives logits that are not numbers. "
                    "Check its weights, or try target.weights=f32."
                )

    def _admit(self, index: int, request: Request) -> Decoding:
        request = replace(request, prompt=self.target.encode(request.prompt))
        if request.logits_processors and self.rule.uses_laws:
            raise SpecdecError("Logits processors need accept=match. Use that, or leave them out.")
        sequence = Decoding(self.target, request, index)
        if self.drafter is not None and self.drafter.needs_continuation:
            if self.rule.uses_laws and not sequence.sampler.is_greedy:
                raise SpecdecError(
                    f"The drafter {self.drafter.name} copies plain decoding's text, which sampling "
                    f"under accept={self.rule.name} leaves. Use accept=match, or a real drafter."
                )
            plain = Decoder(self.target, prefill_chunk=self.prefill_chunk)
            sequence.continuation = plain.generate([request])[0].tokens
        return sequence
