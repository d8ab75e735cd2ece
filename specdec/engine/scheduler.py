"""Which sequences wait, which run, and what each puts in the next pass."""

from collections import deque
from collections.abc import Callable

from specdec.chat.media import media_of
from specdec.engine.batch import Pass, ScheduledRows
from specdec.engine.outputs import Chunk
from specdec.engine.round import Runner
from specdec.engine.sequence import Sequence
from specdec.errors import SpecdecError, check_integer
from specdec.speculation.speculator import failing
from specdec.target import Rows, Target

SPARE_SLOTS = 512  # cache slots past the text, for a draft's rows and room to grow


class Scheduler:
    """First come, first served. A request's samples are admitted together."""

    def __init__(
        self, runner: Runner, batch_size: int, cache_bytes: int | None, prefill_chunk: int
    ) -> None:
        self._runner, self._batch_size, self._chunk = runner, batch_size, prefill_chunk
        self._budget = None if cache_bytes is None else CacheBudget(runner.target, cache_bytes)
        self._waiting: deque[list[Sequence]] = deque()
        self._running: list[Sequence] = []
        self._ended: list[Sequence] = []  # ended before they were admitted

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._ended)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting))

    @property
    def active(self) -> list[Sequence]:
        """Those in the next pass. A request's later samples wait for the first one's prefill."""
        ready = [s for s in self._running if not (s.finish_reason or (s.sample and s.prefilling))]
        return ready[: self._batch_size]

    def add(self, samples: list[Sequence]) -> None:
        if self._budget:
            self._budget.check(samples)
        samples[0].forks = samples[1:]
        if samples[0].finish_reason:
            self._ended += samples
        else:
            self._waiting.append(samples)

    def cancel(self, is_chosen: Callable[[int], bool]) -> None:
        """By request id."""
        self._ended += [s for samples in self._waiting for s in samples if is_chosen(s.id)]
        self._waiting = deque(own for own in self._waiting if not is_chosen(own[0].id))
        for sequence in [*self._running, *self._ended]:
            if is_chosen(sequence.id):
                sequence.finish_reason = sequence.finish_reason or "cancelled"

    def admit(self) -> None:
        runner = self._runner
        while self._can_admit():
            self._running += (samples := self._waiting.popleft())
            first = samples[0]
            prefixes = None if first.scores_prompt else runner.prefixes  # a hit has no logits
            with failing(first):
                hit = None if prefixes is None else prefixes.fetch(first.prompt, runner.taps)
                first.cache, taps = hit or (runner.target.new_cache(), {})
                first.taps, first.cache.media = [taps] if taps else [], media_of(first.prompt)
                for sequence in samples:
                    sequence.admitted, sequence.cached_tokens = runner.clock.last, first.context

    def next(self) -> list[ScheduledRows]:
        """Each decoding sequence at the gate's width, then up to a chunk of prompt rows in all."""
        active, speculator = self.active, self._runner.speculator
        prompts, prompt_rows = [], 0
        for sequence in active:
            if sequence.prefilling:
                rows = ScheduledRows.for_prompt(sequence, self._chunk)
                if prompt_rows + len(rows) > self._chunk:
                    break
                prompts.append(rows)
                prompt_rows += len(rows)
        decoding = [sequence for sequence in active if not sequence.prefilling]
        packs = self._runner.target.network.packs
        for group in [decoding] if packs else [[sequence] for sequence in decoding]:
            with failing(*group):
                speculator.plan(group, prompt_rows if packs else 0)
        live = [sequence for sequence in decoding if not sequence.finish_reason]
        return [ScheduledRows.for_step(s, speculator.width(s)) for s in live] + prompts

    def is_steady(self, now: Pass) -> bool:
        """Whether the pass after this plain one has the same sequences, and needs none of the
        tokens that this one is yet to give."""
        sequences, is_probing = (
            [rows.sequence for rows in now.batch],
            self._runner.speculator.is_probing,
        )
        if sequences != self.active or self._can_admit() or self._runner.observes:
            return False
        return not any(
            s.constraint is not None
            or s.sampler.processors
            or is_probing(s)
            or len(s.tokens) + 1 >= s.limit
            for s in sequences
        )

    def collect(self) -> list[Chunk]:
        """A chunk for each sequence that has news. Those that have ended are freed."""
        runner, ended, self._ended = self._runner, self._ended, []
        for sequence in self._running:
            if sequence.finish_reason and not (sequence.error or sequence.prefilling):
                with failing(sequence):
                    sequence.cache.rollback()  # a step may be in flight past its last token
                    runner.save_prefix(sequence)
            if sequence.finish_reason:
                runner.speculator.forget(sequence)
        chunks = [s.chunk(runner.returned_taps) for s in ended + self._running if s.has_news]
        self._running = [sequence for sequence in self._running if not sequence.finish_reason]
        return chunks

    def _can_admit(self) -> bool:
        if not self._waiting:
            return False
        live = [sequence for sequence in self._running if not sequence.finish_reason]
        fits = self._budget is None or self._budget.fits(live + self._waiting[0])
        return fits and len(live) < self._batch_size


class CacheBudget:
    """Counts each of the target's caches at its sequence's greatest length, so none need ever be
    stopped to make room. Bytes per token are extrapolated from caches of two lengths."""

    def __init__(self, target: Target, most: int) -> None:
        check_integer("cache_bytes", most, 1)
        short, long = (_cache_bytes(target, slots) for slots in (SPARE_SLOTS, 2 * SPARE_SLOTS))
        self._most, self._fixed, self._per_token = most, short, (long - short) / SPARE_SLOTS

    def fits(self, sequences: list[Sequence]) -> bool:
        return self._needed(sequences) <= self._most

    def check(self, samples: list[Sequence]) -> None:
        if not self.fits(samples):
            raise SpecdecError(
                f"This request may need {self._needed(samples):,.0f} bytes of cache, but "
                f"cache_bytes is {self._most:,}. Raise that, or lower max_tokens or n."
            )

    def _needed(self, sequences: list[Sequence]) -> float:
        return sum(self._fixed + self._per_token * sequence.limit for sequence in sequences)


def _cache_bytes(target: Target, slots: int) -> int:
    cache = target.new_cache()
    cache.fill(slots - 1)
    target.forward([Rows(cache, [0], logits=0)])  # never evaluated: it only settles the shapes
    return cache.nbytes
