"""Decoding under load: requests arrive at random, whether or not the engine keeps up."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from specdec.engine import Engine, Generation, Request

TURN_SECONDS = 0.2


class Timed(NamedTuple):
    result: Generation
    arrival: float | None = None  # seconds from the first of its group, under load
    token_seconds: Sequence[float] = ()  # from its arrival to each token


def poisson_arrivals(count: int, rate: float, seed: Sequence[int]) -> list[float]:
    """Arrival times in seconds, the first at 0. Another rate gives the same pattern, stretched."""
    times = np.random.default_rng(seed).exponential(1 / rate, count).cumsum()
    return (times - times[:1]).tolist()


class Traffic:
    """One engine under load. Its clock runs while the engine does, and jumps over idle times."""

    def __init__(
        self, engine: Engine, requests: Sequence[Request], arrivals: Sequence[float]
    ) -> None:
        self._engine, self._coming = engine, deque(zip(arrivals, requests, strict=True))
        self._arrived: dict[int, tuple[float, list[float]]] = {}  # by the engine's id
        self._results: dict[int, Generation] = {}
        self._now, self.progress = 0.0, 0  # tokens of prompts and answers

    @property
    def busy(self) -> bool:
        return bool(self._coming or self._engine.busy)

    @property
    def results(self) -> list[Timed]:
        return [Timed(self._results[id], *times) for id, times in self._arrived.items()]

    def take_turn(self) -> None:
        spent = 0.0
        while self.busy and spent < TURN_SECONDS:
            spent += self._step()
        started = perf_counter()
        mx.synchronize()  # a pass in flight must not run in another's turn
        self._now += perf_counter() - started

    def _step(self) -> float:
        engine, coming = self._engine, self._coming
        self._now = self._now if engine.busy else max(self._now, coming[0][0])
        while coming and coming[0][0] <= self._now:
            arrival, request = coming.popleft()
            self._arrived[engine.add(request)] = arrival, []
            self.progress += len(request.prompt)
        started = perf_counter()
        chunks = engine.step()
        self._now += (seconds := perf_counter() - started)
        for chunk in chunks:
            if chunk.error:
                raise chunk.error
            arrival, times = self._arrived[chunk.id]
            times.extend([round(self._now - arrival, 6)] * len(chunk.tokens))
            self.progress += len(chunk.tokens)
            if chunk.result:
                self._results[chunk.id] = chunk.result
        return seconds


def decode_in_turns(loads: Mapping[Engine, Traffic]) -> None:
    """Runs the engine that is furthest behind next, so the machine's drift affects all alike."""
    while busy := [load for load in loads.values() if load.busy]:
        chosen = min(busy, key=lambda load: load.progress)
        with ExitStack() as others:
            for engine in (engine for engine, load in loads.items() if load is not chosen):
                others.enter_context(engine.paused())
            chosen.take_turn()


def timeline(plain: Timed, drafted: Timed) -> dict[str, object]:
    """The fields that load adds to a line of generations.jsonl."""
    if drafted.arrival is None:
        return {}
    return {
        "arrival_seconds": drafted.arrival,
        "token_seconds": drafted.token_seconds,
        "baseline_token_seconds": plain.token_seconds,
    }
