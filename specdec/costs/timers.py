"""One timed pass or proposal. Each call returns its seconds.

The engine needs a cost table before it can run, and no real text gives every row count at every
cache length. So these classes lie below the engine, and act out the parts of its loop themselves.
"""

import random
from dataclasses import replace
from functools import cached_property
from time import perf_counter

import mlx.core as mx

from specdec.sampling import Draws, Sampler, Sampling
from specdec.speculation import DraftContext, DraftCursor, Drafter, Verification
from specdec.speculation.cursor import propose
from specdec.target import Cache, Rows, Tap, Target

DRIFT = 24  # tokens that a timed cache may grow before it is made again
PLAIN_STEPS = 3  # these are pipelined, and timed together
KEPT = 2  # the rows that a typical round keeps


class Timer:
    def __init__(self, target: Target) -> None:
        self._target, self._random = target, random.Random(0)
        self._sampler = Sampler(target.kernels, Sampling(), Draws(0, "tuning"))

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._target.vocab_size), k=count)


class VerifyTimer(Timer):
    """Times what a round does to verify: the pass, a token for each row, and the rollback.

    It keeps one row, as a round does whose first draft token is wrong. A recurrent model's replay
    is then part of the price. Rows of real text share more experts than random tokens do, so a
    model that has experts reads real text.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._caches: dict[int, Cache] = {}
        self._prefilled: dict[int, Cache] = {}

    def __call__(self, length: int, rows: int) -> float:
        cache = self._cache(length)
        tokens = self._following(cache, rows)
        started = perf_counter()
        (output,) = self._target.forward([Rows(cache, tokens)])
        chosen = self._sampler.draw(output.logits, tokens)
        cache.commit(1)
        mx.eval(chosen, cache.state)
        return perf_counter() - started

    def plain_step(self, length: int) -> float:
        """Times steps that are pipelined as in the engine, so that Python's time is hidden.

        The clock starts before any work does. A late start would make a step look too fast.
        """
        cache = self._cache(length)
        tokens = self._following(cache, 1)

        def build(token: mx.array) -> mx.array:
            (output,) = self._target.forward([Rows(cache, token)])
            cache.commit()
            return self._sampler.draw(output.logits, tokens)

        queued = build(mx.array(tokens, mx.int32))
        started = perf_counter()
        mx.async_eval(queued)
        for _ in range(PLAIN_STEPS - 1):
            last, queued = queued, build(queued)
            mx.async_eval(queued)
            mx.eval(last)
        mx.eval(queued)
        return (perf_counter() - started) / PLAIN_STEPS

    def _cache(self, length: int) -> Cache:
        if length not in self._caches or self._caches[length].length > length + DRIFT:
            self._caches[length] = self._new_cache(length)
            self(length, 1)  # warms up
        return self._caches[length]

    def _new_cache(self, length: int) -> Cache:
        cache = self._target.new_cache()
        if not self._target.network.has_experts:
            cache.fill(length)
            return cache
        if length not in self._prefilled:
            self._target.prefill(cache, self._following(cache, length))
            self._prefilled[length] = cache
        return self._prefilled[length].fork()

    def _following(self, cache: Cache, count: int) -> list[int]:
        if not self._target.network.has_experts:
            return self._tokens(count)
        return [self._text[(cache.length + i) % len(self._text)] for i in range(count)]

    @cached_property
    def _text(self) -> list[int]:
        from specdec.prompts import read_prompts  # it loads Arrow, which is slow

        text = "\n\n".join(prompt.turns[0] for prompt in read_prompts())
        tokens = self._target.tokenizer.encode(text, verbose=False)
        return [token for token in tokens if token < self._target.vocab_size]


class DraftTimer(Timer):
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

    def __call__(self, length: int, width: int, sequences: int = 1) -> float:
        started = self._sequences.setdefault(length, [])
        if any(len(tokens) + KEPT + width >= self._target.context_length for tokens, _ in started):
            started.clear()  # a drafter with no room left would seem to cost nothing
        while len(started) < sequences:
            started.append(self._start(length))
        for tokens, _ in started[:sequences]:
            tokens += self._tokens(KEPT)
        return self._round(started[:sequences], KEPT, width)

    def first_draft(self, length: int) -> float:
        """The seconds to start a sequence and draft one token, after a prompt of that length."""
        if length not in self._first_seconds:
            self._start(length)
        return self._first_seconds.pop(length)

    def _start(self, length: int) -> tuple[list[int], DraftCursor]:
        tokens, continuation = self._tokens(length + 1), self._tokens(256)
        view = DraftContext(tokens, length, self._sampler, continuation, lambda features: True)
        if self._drafter.reads_cache:  # it need not grow with the text, to be timed
            cache = self._target.new_cache()
            view = replace(view, cache=cache)
            cache.fill(length - 1)
            self._target.prefill(cache, tokens[-2:-1])
            mx.eval(cache.state)
        started = perf_counter()
        sequence = tokens, DraftCursor(self._drafter, view)
        seconds = perf_counter() - started
        self._first_seconds[length] = seconds + self._round([sequence], kept=length, width=1)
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
        drafts = propose(cursors, [width] * len(cursors), beams)
        for cursor, draft in zip(cursors, drafts, strict=True):
            cursor.read(draft, width, self._target.vocab_size)
        return perf_counter() - started

    def _taps(self, rows: int) -> dict[Tap, mx.array]:
        hidden = mx.ones((rows, self._target.hidden_size), self._dtype)
        return dict.fromkeys(self._drafter.taps, hidden)
