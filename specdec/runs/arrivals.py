"""Decoding under load: requests arrive at random, whether or not the engine keeps up."""

from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specdec.engine import Engine, Generation, Request


class Timed(NamedTuple):
    result: Generation
    arrival: float | None = None  # seconds from the first of its group, under load
    token_seconds: Sequence[float] = ()  # from its arrival to each token


def poisson_arrivals(count: int, rate: float, seed: Sequence[int]) -> list[float]:
    """From 0. Another rate gives the same pattern, stretched."""
    times = np.random.default_rng(seed).exponential(1 / rate, count).cumsum()
    return (times - times[:1]).tolist()


def decode_as_they_arrive(
    engine: Engine, requests: Sequence[Request], arrivals: Sequence[float]
) -> list[Timed]:
    """The clock runs while the engine does, and jumps over the times when it has nothing to do."""
    coming, now = deque(zip(arrivals, requests, strict=True)), 0.0
    arrived: dict[int, tuple[float, list[float]]] = {}
    results = {}
    while coming or engine.busy:
        now = now if engine.busy else max(now, coming[0][0])
        while coming and coming[0][0] <= now:
            arrival, request = coming.popleft()
            arrived[engine.add(request)] = arrival, []
        started = perf_counter()
        chunks = engine.step()
        now += perf_counter() - started
        for chunk in chunks:
            if chunk.error:
                raise chunk.error
            arrival, times = arrived[chunk.id]
            times.extend([round(now - arrival, 6)] * len(chunk.tokens))
            if chunk.result:
                results[chunk.id] = chunk.result
    return [Timed(results[id], *times) for id, times in arrived.items()]


def timeline(plain: Timed, drafted: Timed) -> dict[str, object]:
    """The fields that load adds to a line of generations.jsonl."""
    if drafted.arrival is None:
        return {}
    return {
        "arrival_seconds": drafted.arrival,
        "token_seconds": drafted.token_seconds,
        "baseline_token_seconds": plain.token_seconds,
    }
