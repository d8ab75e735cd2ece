"""One timed pass or proposal, on random tokens. Each call returns its seconds."""

import random
from time import perf_counter

import mlx.core as mx

from specdec.sampling import Draws, Sampler, Sampling
from specdec.speculation import DraftContext, DraftCursor, Drafter, Verification
from specdec.speculation.cursor import propose
from specdec.target import Cache, Rows, Tap, Target

DRIFT = 24  # tokens that a timed cache may grow before it is made again


class Probe:
    def __init__(self, target: Target) -> None:
        self._target, self._random = target, random.Random(0)
        self._sampler = Sampler(target.kernels, Sampling(), Draws(0, "tuning"))

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._target.vocab_size), k=count)


class VerifyProbe(Probe):
    """Times what a round does to verify: the pass, a token for each row, and the rollback.

    It keeps one row, as a round does whose first draft token is wrong. A recurrent model's replay
    is then part of the price.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._caches: dict[int, Cache] = {}

    def __call__(self, context: int, rows: int) -> float:
        if context not in self._caches or self._caches[context].length > context + DRIFT:
            self._caches[context] = self._target.new_cache()
            self._caches[context].fill(context)
            self(context, 1)  # warms up
        cache, tokens = self._caches[context], self._tokens(rows)
        started = perf_counter()
        (output,) = self._target.forward([Rows(cache, tokens)])
        chosen = self._sampler.draw(output.logits, tokens)
        cache.commit(1)
        mx.eval(chosen, cache.state)
        return perf_counter() - started


class DraftProbe(Probe):
    """Times a drafter's part in a round, after one that kept a single row."""

    def __init__(self, target: Target, drafter: Drafter) -> None:
        super().__init__(target)
        self._drafter = drafter
        # A tap of another type than the model's would widen the drafter's weights at every call.
        self._dtype = target.embed([0]).dtype
        self._sequences: dict[int, list[tuple[list[int], DraftCursor]]] = {}
        self._logits = mx.random.normal((1, target.vocab_size), self._dtype, key=mx.random.key(0))

    def __call__(self, context: int, width: int, sequences: int = 1) -> float:
        started = self._sequences.setdefault(context, [])
        while len(started) < sequences:
            tokens = self._tokens(context + 1)
            view = DraftContext(tokens, context, self._sampler, continuation=self._tokens(256))
            started.append((tokens, DraftCursor(self._drafter, view)))
            self._round(started[-1:], kept=context, width=1)  # the drafter's prefill
        for tokens, _ in started[:sequences]:
            tokens += self._tokens(1)
        return self._round(started[:sequences], kept=1, width=width)

    def _round(
        self, sequences: list[tuple[list[int], DraftCursor]], kept: int, width: int
    ) -> float:
        taps, verified = self._taps(kept), self._taps(1 + width)
        logits, rejected = mx.repeat(self._logits, 1 + width, axis=0), self._tokens(width)
        mx.eval(taps, verified, logits)
        started = perf_counter()
        for tokens, cursor in sequences:
            cursor.keep(tokens[-1 - kept : -1], taps)
            rows, parents = [tokens[-2], *rejected], list(range(-1, width))
            cursor.on_verify(Verification(rows, parents, logits, verified, [0]))
        propose([cursor for _, cursor in sequences], [width] * len(sequences))
        return perf_counter() - started

    def _taps(self, rows: int) -> dict[Tap, mx.array]:
        hidden = mx.ones((rows, self._target.hidden_size), self._dtype)
        return dict.fromkeys(self._drafter.taps, hidden)
