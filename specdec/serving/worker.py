"""The one thread that drives the engine, and the jobs that other threads hand it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import NamedTuple

from specdec.engine import Chunk, Engine, Generation, Request
from specdec.serving.errors import Refusal

WAKE_SECONDS = 0.2  # so that an idle worker sees a signal, or its deadline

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


@dataclass
class Entry:
    """One of a job's requests, in the engine."""

    job: Job
    first_choice: int
    token_seconds: dict[int, list[float]] = field(default_factory=dict)  # by unfinished sample


class Worker:
    """Any thread may call `submit`, `cancel` and `close`, and so may a signal's handler."""

    def __init__(self, engine: Engine, observers: Sequence[Callable[[Served], None]]) -> None:
        self._engine, self._observers = engine, observers
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._entries: dict[int, Entry] = {}  # by the engine's id
        self._deadline = math.inf
        self.running = self.waiting = 0  # sequences

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        self._inbox.put(partial(self._cancel, job))

    def close(self, grace: float) -> None:
        """Cancels whatever is in flight after so many seconds."""
        self._deadline = min(self._deadline, perf_counter() + grace)

    def run(self, goes_on: Callable[[], bool]) -> None:
        """For as long as `goes_on`, and then until the engine is empty."""
        engine = self._engine
        while goes_on() or engine.busy or not self._inbox.empty():
            with suppress(Empty):
                self._inbox.get(block=not engine.busy, timeout=WAKE_SECONDS)()
                while not self._inbox.empty():
                    self._inbox.get()()
            if perf_counter() > self._deadline:
                for job in {entry.job for entry in self._entries.values()}:
                    self._cancel(job)
            for chunk in engine.step() if engine.busy else ():
                self._pass_on(chunk)
            unfinished = sum(len(entry.token_seconds) for entry in self._entries.values())
            self.running, self.waiting = unfinished - engine.waiting, engine.waiting

    def _add(self, job: Job) -> None:
        try:
            for number, request in enumerate(job.requests):
                times: dict[int, list[float]] = {sample: [] for sample in range(request.n)}
                self._entries[self._engine.add(request)] = Entry(job, number * request.n, times)
        except Exception as error:
            job.deliver(error)
            self._cancel(job)
        else:
            job.deliver(None)

    def _cancel(self, job: Job) -> None:
        for id, entry in self._entries.items():
            if entry.job is job:
                self._engine.cancel(id)

    def _pass_on(self, chunk: Chunk) -> None:
        entry, result = self._entries[chunk.id], chunk.result
        job, times = entry.job, entry.token_seconds[chunk.sample]
        times += [perf_counter() - job.arrival] * len(chunk.tokens)
        if result:  # first, so that a client which has its answer finds it counted
            del entry.token_seconds[chunk.sample]
            if not entry.token_seconds:
                del self._entries[chunk.id]
            for observe in self._observers:
                observe(Served(job, result, times))
        if chunk.error:
            job.deliver(chunk.error)
        elif result and result.finish_reason == "cancelled":  # or else the client has left
            job.deliver(Refusal(503, "The server is stopping. Ask again once it is back."))
        elif result or job.streams:
            job.deliver((entry.first_choice + chunk.sample, chunk))
