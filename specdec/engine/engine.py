"""The one decoding loop."""

import itertools
from collections import abc
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import cast

from specdec.costs import CostTable
from specdec.costs.store import cost_key, find_costs, review_costs
from specdec.engine.drafts import NoDrafter, NoSpeculator, live_drafts
from specdec.engine.outputs import Chunk, Generation
from specdec.engine.request import Request
from specdec.engine.round import Runner
from specdec.engine.scheduler import Scheduler
from specdec.engine.sequence import Sequence
from specdec.engine.stages import Pass
from specdec.errors import SpecdecError, check_integer
from specdec.gates import CostGate
from specdec.kernels import claim_stream
from specdec.sampling import AcceptRule, find_rule
from specdec.speculation import Drafter, Gate, Speculator, traits_of
from specdec.speculation.speculator import failing
from specdec.target import PrefixCache, Tap, Target
from specdec.target.network import PREFILL_CHUNK


class Engine:
    """Decodes requests together as they come and go. One thread must make all the calls.

    Args:
        drafter: by default none, which decodes plainly.
        gate: by default `CostGate`.
        costs: by default the cached table, which is measured on first use.
        accept: a built-in rule's name, such as `match` or `ratio`, or an `AcceptRule`.
        batch_size: the most sequences in a pass. The rest wait.
        cache_bytes: requests also wait until their caches, at full length, would fit in this.
        prefix_cache: lets a prompt start from the cache of an earlier text.
        taps: hidden states to return in each `Generation`.
        prefill_chunk: the most prompt rows in a pass. By default 256, or on a GPU 2,048.
        prefill_beside: fewer, for a pass that others decode in. Only an exact target heeds it.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        gate: Gate | None = None,
        costs: CostTable | None = None,
        *,
        accept: str | AcceptRule = "match",
        batch_size: int = 8,
        cache_bytes: int | None = None,
        prefix_cache: PrefixCache | None = None,
        taps: abc.Sequence[Tap] = (),
        prefill_chunk: int | None = None,
        prefill_beside: int | None = None,
    ) -> None:
        claim_stream()
        parts = {Drafter: drafter, Gate: gate, CostTable: costs, PrefixCache: prefix_cache}
        for kind, given in parts.items():
            if given is not None and not isinstance(given, kind):
                raise SpecdecError(f"Expected a specdec.{kind.__name__} object, but got {given!r}.")
        if prefix_cache is not None and prefix_cache.target is not target:
            raise SpecdecError("This prefix cache was made for another target. Make one for each.")
        check_integer("batch_size", batch_size, 1, 1024)
        if prefill_chunk is None:  # an inexact target's prefixes are cut at these short chunks
            prefill_chunk = target.prefill_chunk if prefix_cache is None else PREFILL_CHUNK
        check_integer("prefill_chunk", prefill_chunk, 1)
        if prefill_beside is not None:
            check_integer("prefill_beside", prefill_beside, 1, prefill_chunk)
        if costs is not None:
            costs.check_fits(cost_key(target))
        self.target, self.drafter, self.batch_size = target, drafter, batch_size
        self.gate = CostGate() if gate is None else gate
        self.rule = find_rule(accept)
        self._table: CostTable | None = None  # set if the gate has prices
        self._has_batched = False

        speculator = NoSpeculator() if drafter is None else self._speculator(drafter, costs)
        drafter = NoDrafter() if drafter is None else drafter
        target.check_taps([*drafter.taps, *taps])
        self._runner = Runner(target, drafter, speculator, self.rule, prefix_cache, taps)
        self._scheduler = Scheduler(
            target, speculator, prefix_cache, batch_size, cache_bytes, prefill_chunk, prefill_beside
        )
        self._taps, self._prefill_chunk = taps, prefill_chunk
        self._ids = itertools.count()
        self._ahead: Pass | None = None

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        return bool(self._scheduler.busy or self._ahead)

    @property
    def waiting(self) -> int:
        """The sequences that have no place in the batch yet."""
        return self._scheduler.waiting

    @property
    def cache_use(self) -> float:
        """The share of `cache_bytes` that is set aside for the running sequences."""
        return self._scheduler.cache_use

    def add(self, request: Request) -> int:
        """Queues a request, and returns the id of its chunks. A bad one raises, and harms none."""
        if not isinstance(request, Request):
            raise SpecdecError("Engine.add takes a specdec.Request. Give it Request(prompt).")
        id = next(self._ids)
        prompt = self.target.encode(request.prompt, request.template_kwargs)
        if request.logits_processors and self.rule.compares_probs(greedy=False):
            raise SpecdecError("Logits processors need accept=match. Use that, or leave them out.")
        samples: list[Sequence] = []
        for continuation in self._continuations(request):
            first = samples[0] if samples else None
            sample = Sequence(self.target, self.rule, request, prompt, id, first, continuation)
            samples.append(sample)
        self._scheduler.add(samples)
        return id

    def cancel(self, id: int) -> None:
        """The next step frees the request, and gives its last chunk. One that has ended is left."""
        self._scheduler.cancel(lambda request_id: request_id == id)

    def step(self) -> list[Chunk]:
        """Runs one pass, and returns a chunk for each sequence that gained a token or ended.

        It raises for no request: an error ends its own sequence, and goes in the last chunk.
        """
        claim_stream()
        runner, scheduler = self._runner, self._scheduler
        launched, self._ahead = self._ahead, None
        idle = 0.0
        if launched is None:
            idle = runner.clock.lap()
            scheduler.admit(runner.clock.last, runner.taps)
        with failing(*scheduler.active):
            launched = launched or runner.launch(scheduler.plan(), idle)
            # A plain step keeps its row whatever the token, so the next can be queued before that
            # token is read. The device then never waits for Python, as in mlx-lm. But a drafter
            # that reads every pass would wait for the one that was queued.
            if launched.is_plain and not runner.traits.observes and scheduler.is_steady(launched):
                launched = runner.commit_early(launched)
                plans = scheduler.plan()  # if these have drafts, the next step takes them up
                if all(plan.is_plain for plan in plans.values()):
                    self._ahead = runner.launch(plans, ahead=True)
            runner.finish(launched)
            self._ahead = self._ahead and runner.apply_masks(self._ahead)
            self._has_batched |= len(launched.batch) > 1
        chunks = scheduler.collect(self._taps)
        if chunks and chunks[0].result:
            self._review(chunks[0].result)
        return chunks

    def paused(self) -> AbstractContextManager[object]:
        """The time in this block counts in no round."""
        return self._runner.clock.paused()

    def generate(self, requests: abc.Iterable[Request]) -> list[Generation]:
        """The results of `stream`, by request and then by sample."""
        done = {(c.id, c.sample): c.result for c in self.stream(requests) if c.result}
        return [done[key] for key in sorted(done)]

    def stream(self, requests: abc.Iterable[Request]) -> abc.Iterator[Chunk]:
        """Adds the requests, and yields their chunks. The first error is raised, and ends all."""
        if self.busy:
            raise SpecdecError("This engine has other requests. Use add and step beside them.")
        chunks = self._chunks(requests)
        next(chunks)  # a bad request then raises now, and closing the stream always cancels
        return cast(abc.Iterator[Chunk], chunks)

    def _speculator(self, drafter: Drafter, costs: CostTable | None) -> Speculator[Sequence]:
        drafter.attach(self.target)
        prices = None
        if self.gate.needs_prices:
            measure = partial(find_costs, self.target, drafter)
            self._table = costs.with_drafter(drafter.cost_key, measure) if costs else measure()
            prices = self._table.prices(drafter.cost_key)
        source = partial(live_drafts, traits_of(drafter), self.target.vocab_size)
        return Speculator(self.gate, source, drafter.name, prices)

    def _review(self, result: Generation) -> None:
        """A round in a batch has only a share of its pass's time, which says nothing of a price."""
        if self._table is not None and not self._has_batched:
            review_costs(self._table, ((r.rows, r.context, r.verify_ms) for r in result.rounds))
        self._has_batched &= self.busy

    def _chunks(self, requests: abc.Iterable[Request]) -> abc.Iterator[Chunk | None]:
        try:
            for request in requests:
                self.add(request)
            yield None
            while self.busy:
                for chunk in self.step():
                    if chunk.error:
                        raise chunk.error
                    yield chunk
        finally:
            self._scheduler.cancel(lambda _: True)
            while self.busy:
                self.step()

    def _continuations(self, request: Request) -> list[abc.Sequence[int]]:
        """For each sample, plain decoding's tokens if the drafter needs them."""
        if self.drafter is None or not self.drafter.needs_continuation:
            return [()] * request.n
        if self.rule.compares_probs(request.sampling.is_greedy):
            raise SpecdecError(
                f"The drafter {self.drafter.name} copies plain decoding's text, which "
                f"accept={self.rule.name} leaves. Use accept=match, or a real drafter."
            )
        with self.paused():
            plain = Engine(self.target, prefill_chunk=self._prefill_chunk)
            results = plain.generate([replace(request, logprobs=None, prompt_logprobs=None)])
        return [result.tokens for result in results]
