"""The one thread that drives the engine, and the jobs that other threads hand it."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import NamedTuple

from specdec.engine import Chunk, Engine, Generation, Request
from specdec.errors import first_line
from specdec.serving.errors import Refusal

log = logging.getLogger(__name__)

WAKE_SECONDS = 0.2  # so that an idle worker sees a signal, or its deadline
# Waking the HTTP thread takes a core from the kernels, so a fast stream's chunks go out together.
STREAM_SECONDS = 0.04
STOPPING = "The server is stopping. Ask again once it is back."

# None once the engine has taken the job, then (choice, chunk). An error is the last.
Event = tuple[int, Chunk] | BaseException | None


@dataclass(eq=False)
class Job:
    id: str
    requests: Sequence[Request]
    streams: bool  # if not, only each sequence's last chunk is delivered
    deliver: Callable[[Event], None]
    arrival: float  # by perf_counter


class Served(NamedTuple):
    """A sequence that has ended."""

    job: Job
    result: Generation
    token_seconds: list[float]  # from the job's arrival to each token


class Part(NamedTuple):
    """Some of the samples of one of a job's prompts."""

    first_choice: int
    request: Request


class Entry(NamedTuple):
    """A part that is in the engine."""

    job: Job
    first_choice: int
    token_seconds: dict[int, list[float]]  # by unfinished sample


class Worker:
    """Any thread may call `submit`, `cancel` and `close`, and so may a signal's handler.

    A job holds at most half of the batch, so that others can start. The rest of it waits here.
    """

    def __init__(self, engine: Engine, observers: Sequence[Callable[[Served], None]]) -> None:
        self._engine, self._observers = engine, observers
        self._share = max(1, engine.batch_size // 2)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._held: dict[Job, deque[Part]] = {}
        self._entries: dict[int, Entry] = {}  # by the engine's id
        self._observing = ThreadPoolExecutor(1)  # so that no stream waits for a disk
        self._learner = engine.drafter
        self._unsent: list[tuple[Job, Event]] = []
        self._deadline, self._sent_at = math.inf, 0.0
        self.running = self.waiting = 0  # sequences
        self.cache_use = 0.0

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._hold, job))

    def cancel(self, job: Job) -> None:
        self._inbox.put(partial(self._cancel, job))

    def close(self, grace: float) -> None:
        """Cancels whatever is in flight after so many seconds."""
        self._deadline = min(self._deadline, perf_counter() + grace)

    def run(self, goes_on: Callable[[], bool]) -> None:
        """For as long as `goes_on`, and then until the engine is empty."""
        with self._observing:
            while goes_on() or self._is_busy or not self._inbox.empty():
                try:
                    self._inbox.get(block=not self._is_busy, timeout=WAKE_SECONDS)()
                    while not self._inbox.empty():
                        self._inbox.get()()
                except Empty:
                    self._learn_if_idle()
                self._step()

    @property
    def _is_busy(self) -> bool:
        return self._engine.busy or bool(self._held)

    def _learn_if_idle(self) -> None:
        if self._learner is None or self._is_busy:
            return
        try:
            self._learner.learn(lambda: not self._inbox.empty() or self._deadline < math.inf)
        except Exception as error:
            log.warning("The drafter goes on without learning: %s", first_line(error))
            self._learner = None

    def _step(self) -> None:
        engine = self._engine
        if perf_counter() > self._deadline:
            for job in {*self._held, *(entry.job for entry in self._entries.values())}:
                self._cancel(job)
        for job in list(self._held):
            self._add_part(job)
        if engine.busy:
            for chunk in engine.step():
                self._pass_on(chunk)
        if perf_counter() >= self._sent_at + STREAM_SECONDS:
            self._send()
        unfinished = sum(len(entry.token_seconds) for entry in self._entries.values())
        held = sum(part.request.n for parts in self._held.values() for part in parts)
        self.running, self.waiting = unfinished - engine.waiting, engine.waiting + held
        self.cache_use = engine.cache_use

    def _hold(self, job: Job) -> None:
        self._held[job] = deque(_parts(job, self._share))

    def _add_part(self, job: Job) -> None:
        """Only one before each pass, since a long prompt takes a while to check."""
        parts = self._held[job]
        taken = sum(len(e.token_seconds) for e in self._entries.values() if e.job is job)
        if taken + parts[0].request.n > self._share:
            return
        first_choice, request = parts.popleft()
        if not parts:
            del self._held[job]
        try:
            id = self._engine.add(request)
        except Exception as error:
            job.deliver(error)
            self._cancel(job)
            return
        self._entries[id] = Entry(job, first_choice, {sample: [] for sample in range(request.n)})
        if not first_choice:
            job.deliver(None)

    def _cancel(self, job: Job) -> None:
        if self._held.pop(job, None):
            job.deliver(Refusal(503, STOPPING))
        for id, entry in self._entries.items():
            if entry.job is job:
                self._engine.cancel(id)

    def _pass_on(self, chunk: Chunk) -> None:
        job, first_choice, token_seconds = self._entries[chunk.id]
        is_first = not token_seconds[chunk.sample]
        token_seconds[chunk.sample] += [perf_counter() - job.arrival] * len(chunk.tokens)
        event: Event = chunk.error or (first_choice + chunk.sample, chunk)
        if chunk.result is None:
            if job.streams:
                self._unsent.append((job, event))
                if is_first:
                    self._send()
            return
        self._send()
        served = Served(job, chunk.result, token_seconds.pop(chunk.sample))
        if not token_seconds:
            del self._entries[chunk.id]
        if chunk.result.finish_reason == "cancelled":  # or else the client has left
            event = Refusal(503, STOPPING)
        self._observing.submit(self._finish, served, event)

    def _send(self) -> None:
        if self._unsent:
            self._sent_at = perf_counter()
        for job, event in self._unsent:
            job.deliver(event)
        self._unsent.clear()

    def _finish(self, served: Served, last: Event) -> None:
        """Observes first, so that a client which has its answer finds it counted."""
        for observe in self._observers:
            try:
                observe(served)
            except Exception:
                log.exception("An answer was sent, but not counted.")
        served.job.deliver(last)


def _parts(job: Job, size: int) -> Iterator[Part]:
    for number, request in enumerate(job.requests):
        for first in range(0, request.n, size):
            samples = replace(request, n=min(size, request.n - first), first_sample=first)
            yield Part(number * request.n + first, samples)
