"""Which sequences wait, which run, and what each puts in the next pass."""

from collections import abc, deque

from specdec.engine.outputs import Chunk
from specdec.engine.sequence import Sequence
from specdec.engine.stages import Pass, Planned, live
from specdec.errors import SpecdecError, check_integer
from specdec.speculation import Speculator
from specdec.speculation.speculator import failing
from specdec.target import PrefixCache, Rows, Tap, Target

SPARE_SLOTS = 512  # cache slots past the text, for a draft's rows and room to grow


class Scheduler:
    """First come, first served. A request's samples are admitted together."""

    def __init__(
        self,
        target: Target,
        speculator: Speculator[Sequence],
        prefixes: PrefixCache | None,
        batch_size: int,
        cache_bytes: int | None,
        prefill_chunk: int,
        prefill_beside: int | None,
    ) -> None:
        self._target, self._speculator, self._prefixes = target, speculator, prefixes
        self._batch_size, self._prefill_chunk = batch_size, prefill_chunk
        # Where rounding depends on a pass's rows, other requests must not move a prompt's cuts.
        self._prefill_beside = prefill_beside if prefill_beside and target.exact else prefill_chunk
        self._budget = None if cache_bytes is None else CacheBudget(target, cache_bytes)
        self._waiting: deque[list[Sequence]] = deque()
        self._running: list[Sequence] = []
        self._ended: list[Sequence] = []  # these ended before they were admitted
        self._is_shortest_first = False  # whether the next pass takes prompts in that order

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._ended)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting))

    @property
    def cache_use(self) -> float:
        return 0.0 if self._budget is None else self._budget.share(self._unfinished())

    @property
    def active(self) -> list[Sequence]:
        """Those in the next pass. A request's later samples wait for the first one's prefill."""
        ready = [s for s in self._unfinished() if not (s.sample and s.text.is_prefilling)]
        return ready[: self._batch_size]

    def add(self, samples: list[Sequence]) -> None:
        if self._budget:
            self._budget.check(samples)
        if samples[0].text.finish_reason:
            self._ended += samples
        else:
            self._waiting.append(samples)

    def cancel(self, is_chosen: abc.Callable[[int], bool]) -> None:
        """`is_chosen` is asked of each request's id."""
        self._ended += [s for samples in self._waiting for s in samples if is_chosen(s.id)]
        self._waiting = deque(samples for samples in self._waiting if not is_chosen(samples[0].id))
        for sequence in self._running + self._ended:
            if is_chosen(sequence.id) and not sequence.text.finish_reason:
                sequence.text.end("cancelled")

    def admit(self, now: float, taps: abc.Sequence[Tap]) -> None:
        """Starts the requests that there is room for. A prefix is reused only if it has `taps`."""
        while self._can_admit():
            samples = self._waiting.popleft()
            self._running += samples
            for sequence in samples:
                sequence.times.admit(now)
            first = samples[0]
            prefixes = None if first.scores_prompt else self._prefixes  # a hit has no logits
            with failing(first):
                first.memory.open(self._target, first.text.prompt, prefixes, taps)

    def plan(self) -> dict[Sequence, Planned]:
        """Each decoding sequence at the gate's width, then up to a chunk of prompt rows in all."""
        active = self.active
        prefilling = [sequence for sequence in active if sequence.text.is_prefilling]
        decoding = [sequence for sequence in active if not sequence.text.is_prefilling]
        max_rows = self._prefill_beside if decoding else self._prefill_chunk
        prompts, prompt_rows = self._plan_prompts(prefilling, max_rows)
        if self._target.network.packs:
            with failing(*decoding):
                self._speculator.plan(decoding, prompt_rows)
        else:  # each sequence has a pass to itself
            for sequence in decoding:
                with failing(sequence):
                    self._speculator.plan([sequence])
        steps = {s: Planned(s.cache_length, self._speculator.width(s)) for s in decoding}
        return live(steps) | prompts

    def is_steady(self, plain: Pass) -> bool:
        """Whether the pass after this one has the same sequences, and needs none of the tokens
        that this one is yet to give."""
        if list(plain.batch) != self.active or self._can_admit():
            return False
        return not any(
            sequence.text.may_be_forced
            or sequence.sampler.processors
            or self._speculator.is_probing(sequence)
            or len(sequence.text.tokens) + 1 >= sequence.text.limit
            for sequence in plain.batch
        )

    def collect(self, taps: abc.Sequence[Tap]) -> list[Chunk]:
        """A chunk for each sequence that has news. Those that have ended are freed."""
        ended, self._ended = self._ended, []
        for sequence in self._running:
            if sequence.text.finish_reason:
                if not (sequence.error or sequence.text.is_prefilling):
                    with failing(sequence):
                        sequence.memory.save(self._prefixes, sequence.text)
                text = sequence.text
                self._speculator.end(sequence, len(text.prompt), text.answered, text.is_whole)
        chunks = [s.chunk(taps) for s in ended + self._running if s.text.has_news]
        self._running = self._unfinished()
        return chunks

    def _plan_prompts(
        self, sequences: list[Sequence], max_rows: int
    ) -> tuple[dict[Sequence, Planned], int]:
        """The plans, and their rows in all. A prompt is cut at each multiple of the chunk, whatever
        shares its passes and wherever it starts.

        While they do not all fit, passes go in turn to the oldest and to those with least left. So
        a short prompt starts beside a long one, and no stream of short ones starves that.
        """
        if self._is_shortest_first:
            sequences = sorted(sequences, key=lambda s: len(s.text.prompt) - s.cache_length)
        plans = {}
        rows = 0
        for sequence in sequences:
            start, prompt = sequence.cache_length, sequence.text.prompt
            end = min((start // self._prefill_chunk + 1) * self._prefill_chunk, start + max_rows)
            chunk = prompt[start:end]
            if rows + len(chunk) > max_rows:
                break
            plans[sequence] = Planned(start, chunk=chunk, emits=end >= len(prompt))
            rows += len(chunk)
        self._is_shortest_first = not self._is_shortest_first and len(plans) < len(sequences)
        return plans, rows

    def _unfinished(self) -> list[Sequence]:
        return [sequence for sequence in self._running if not sequence.text.finish_reason]

    def _can_admit(self) -> bool:
        if not self._waiting:
            return False
        running = self._unfinished()
        fits = self._budget is None or self._budget.fits(running + self._waiting[0])
        return fits and len(running) < self._batch_size


class CacheBudget:
    """Counts each of the target's caches at its sequence's greatest length, so none need ever be
    stopped to make room."""

    def __init__(self, target: Target, max_bytes: int) -> None:
        check_integer("cache_bytes", max_bytes, 1)
        self._max_bytes, self._size = max_bytes, cache_size(target)

    def fits(self, sequences: list[Sequence]) -> bool:
        return self.share(sequences) <= 1

    def share(self, sequences: list[Sequence]) -> float:
        return self._needed(sequences) / self._max_bytes

    def check(self, samples: list[Sequence]) -> None:
        if not self.fits(samples):
            raise SpecdecError(
                f"This request may need {self._needed(samples):,.0f} bytes of cache, but "
                f"cache_bytes is {self._max_bytes:,}. Raise that, or lower max_tokens or n."
            )

    def _needed(self, sequences: list[Sequence]) -> float:
        return sum(self._size(sequence.text.limit) for sequence in sequences)


def cache_size(target: Target) -> abc.Callable[[int], float]:
    """From a text's length to its cache's bytes, extrapolated from caches of two lengths."""
    short, long = (_cache_bytes(target, slots) for slots in (SPARE_SLOTS, 2 * SPARE_SLOTS))
    return lambda length: short + (long - short) / SPARE_SLOTS * length


def _cache_bytes(target: Target, slots: int) -> int:
    cache = target.new_cache()
    cache.fill(slots - 1)
    target.forward([Rows(cache, [0], logits=0)])  # this only settles shapes, and is never run
    return cache.nbytes
