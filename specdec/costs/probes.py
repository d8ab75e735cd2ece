"""One timed pass or proposal, on random tokens. Each call returns its seconds."""

import random
from time import perf_counter

import mlx.core as mx

from specdec.sampling import Draws, Sampler, Sampling
from specdec.speculation import DraftContext, DraftCursor, Drafter, Verification
from specdec.speculation.cursor import propose
from specdec.target import Cache, Rows, Tap, Target

DRIFT = 24  # tokens that a timed cache may grow before it is made again
PLAIN_STEPS = 2  # whose ends are timed, each with the next in flight
KEPT = 2  # rows, of a usual round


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
        cache, tokens = self._cache(context), self._tokens(rows)
        started = perf_counter()
        (output,) = self._target.forward([Rows(cache, tokens)])
        chosen = self._sampler.draw(output.logits, tokens)
        cache.commit(1)
        mx.eval(chosen, cache.state)
        return perf_counter() - started

    def plain_step(self, context: int) -> float:
        """The engine queues each before it waits for the last, so Python's time is hidden."""
        cache, tokens = self._cache(context), self._tokens(1)

        def launch(token: mx.array) -> mx.array:
            (output,) = self._target.forward([Rows(cache, token)])
            cache.commit()
            mx.async_eval(chosen := self._sampler.draw(output.logits, tokens))
            return chosen

        queued, ends = launch(mx.array(tokens, mx.int32)), []
        for _ in range(PLAIN_STEPS):
            last, queued = queued, launch(queued)
            mx.eval(last)
            ends.append(perf_counter())
        mx.eval(queued)
        return (ends[-1] - ends[0]) / (PLAIN_STEPS - 1)

    def _cache(self, context: int) -> Cache:
        if context not in self._caches or self._caches[context].length > context + DRIFT:
            self._caches[context] = self._target.new_cache()
            self._caches[context].fill(context)
            self(context, 1)  # warms up
        return self._caches[context]


class DraftProbe(Probe):
    """Times a drafter's part in a round of the default gate, after one that kept two rows.

    So a sequence that decodes alone gets a tree, and the drafter asks between its steps.
    """

    def __init__(self, target: Target, drafter: Drafter) -> None:
        super().__init__(target)
        self._drafter = drafter
        # A tap of another type than the model's would widen the drafter's weights at every call.
        self._dtype = target.embed([0]).dtype
        self._sequences: dict[int, list[tuple[list[int], DraftCursor]]] = {}
        self._first_seconds: dict[int, float] = {}
        self._logits = mx.random.normal((1, target.vocab_size), self._dtype, key=mx.random.key(0))

    def __call__(self, context: int, width: int, sequences: int = 1) -> float:
        started = self._sequences.setdefault(context, [])
        while len(started) < sequences:
            started.append(self._start(context))
        for tokens, _ in started[:sequences]:
            tokens += self._tokens(KEPT)
        return self._round(started[:sequences], KEPT, width)

    def first_draft(self, context: int) -> float:
        """Of one token, after a prompt of that length."""
        if context not in self._first_seconds:
            self._start(context)
        return self._first_seconds.pop(context)

    def _start(self, context: int) -> tuple[list[int], DraftCursor]:
        tokens, continuation = self._tokens(context + 1), self._tokens(256)
        view = DraftContext(tokens, context, self._sampler, continuation, lambda features: True)
        started = perf_counter()
        sequence = tokens, DraftCursor(self._drafter, view)
        seconds = perf_counter() - started
        self._first_seconds[context] = seconds + self._round([sequence], kept=context, width=1)
        return sequence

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
        cursors = [cursor for _, cursor in sequences]
        beams = [1] if len(cursors) == 1 and self._target.takes_trees else []
        for cursor, draft in zip(
            cursors, propose(cursors, [width] * len(cursors), beams), strict=True
        ):
            cursor.read(draft, width, self._target.vocab_size)
        return perf_counter() - started

    def _taps(self, rows: int) -> dict[Tap, mx.array]:
        hidden = mx.ones((rows, self._target.hidden_size), self._dtype)
        return dict.fromkeys(self._drafter.taps, hidden)
