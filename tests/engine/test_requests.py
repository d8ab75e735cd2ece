"""Requests come and go, and none is touched by another's fate."""

import gc
import random
from collections import defaultdict
from dataclasses import replace

import mlx.core as mx
import pytest
from support.doubles import FunctionDrafter, drain, spy_on_passes
from support.tiny import random_tokens

import specdec
from drafters import ModelDrafter, NgramDrafter
from specdec import Draft, Engine, FixedGate, Gate, PrefixCache, Request, Sampling, SpecdecError

pytestmark = pytest.mark.slow_on_stock

POISON = 63  # a prompt that starts with it makes the doubles below raise


def request(prompt, max_tokens=8, **options):
    return Request(prompt, max_tokens, **{"end_tokens": []} | options)


def alone(target, request):
    return [result.tokens for result in Engine(target, batch_size=1).generate([request])]


def test_a_request_joins_those_that_are_running(target, monkeypatch):
    engine, first, second = Engine(target), request([1, 2], 12), request([3, 4, 5], 4)
    expected, passes = (
        alone(target, first) + alone(target, second),
        spy_on_passes(monkeypatch, target),
    )
    ids = [engine.add(first)]
    early = [chunk for _ in range(3) for chunk in engine.step()]
    ids.append(engine.add(second))
    assert [chunk.result.tokens for chunk in map(drain(engine).get, ids)] == expected
    assert [chunk.tokens for chunk in early] == [[token] for token in expected[0][:3]]
    assert passes[:6] == [[2], [1], [1], [1], [1, 3], [1, 1]]  # one step was in flight
    assert (engine.busy, engine.step()) == (False, [])


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 6])
def test_cancelling_frees_a_request_at_any_stage(target, steps):
    engine = Engine(target, batch_size=2, prefill_chunk=4)
    requests = [request(random_tokens(6, seed), 20) for seed in range(3)]
    ids = list(map(engine.add, requests))
    streamed = [t for _ in range(steps) for c in engine.step() if c.id == ids[0] for t in c.tokens]
    for id in (ids[0], ids[2], ids[0], 99, None):
        engine.cancel(id)
    ended = {chunk.id: chunk.result for chunk in engine.step() if chunk.result}
    assert {id: result.finish_reason for id, result in ended.items()} == dict.fromkeys(
        ids[::2], "cancelled"
    )
    assert ended[ids[0]].tokens == streamed == alone(target, requests[0])[0][: len(streamed)]
    assert [drain(engine)[ids[1]].result.tokens] == alone(target, requests[1])


@pytest.mark.parametrize(
    "bad",
    [
        request([]),
        request([64]),
        request([1] * 1024),
        "text",
        request([1], n=2, logits_processors=[abs]),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_trace(target, bad):
    engine, good = Engine(target, accept="ratio"), request([1, 2])
    id = engine.add(good)
    engine.step()
    with pytest.raises(SpecdecError):
        engine.add(bad)
    assert {i: [c.result.tokens] for i, c in drain(engine).items()} == {id: alone(target, good)}


def check(tokens):
    if tokens[0] == POISON:
        raise RuntimeError("poisoned")


class Fragile(NgramDrafter):
    """Raises in the named method, for a poisoned prompt."""

    def __init__(self, where):
        super().__init__(1)
        self.where = where

    def visit(self, where, tokens):
        if where == self.where:
            check(tokens)

    def start(self, context):
        self.visit("start", context.tokens)
        return super().start(context)

    def commit(self, state, tokens, taps):
        self.visit("commit", state.tokens)

    def on_verify(self, state, verification):
        self.visit("on_verify", state.tokens)

    def propose_trees(self, states, depths, beams):  # which shares no call for chains
        return []

    def propose(self, state, width):
        self.visit("propose", state.tokens)
        if self.where == "shape" and state.tokens[0] == POISON:
            return Draft([1], {"confidence": [1, 1]})
        return super().propose(state, width)


class FragileGate(Gate):
    def __init__(self, where):
        super().__init__(3)
        self.where = where

    def start(self):
        return []

    def plan(self, situation):
        for candidate in situation.candidates:
            candidate.state[:] = candidate.tokens[:1]
        return [candidate.context % 4 for candidate in situation.candidates]

    def keep(self, state, drafted, features):
        check(state if self.where == "keep" else [0])
        return drafted

    def observe(self, state, drafted, accepted):
        check(state if self.where == "observe" else [0])


@pytest.mark.parametrize(
    "where", ["start", "commit", "propose", "shape", "on_verify", "keep", "observe"]
)
def test_a_fault_ends_its_own_sequence(target, where):
    engine = Engine(target, Fragile(where), FragileGate(where))
    requests = [request([first, 2, 3], 12) for first in (1, POISON, 2)]
    ids = list(map(engine.add, requests))
    before, failed, after = map(drain(engine).get, ids)
    assert failed.result.finish_reason == "error"
    assert isinstance(failed.error, SpecdecError if where == "shape" else RuntimeError)
    assert [[c.result.tokens] for c in (before, after)] == [alone(target, r) for r in requests[::2]]
    with pytest.raises(type(failed.error)):
        engine.generate(requests)
    assert not engine.busy


def test_a_fault_in_a_shared_call_ends_its_sequences_and_the_engine_lives_on(target, monkeypatch):
    engine, requests = Engine(target, batch_size=2), [request([i, 2]) for i in range(3)]
    ids = list(map(engine.add, requests))
    with monkeypatch.context() as patch:
        patch.setattr(target, "forward", lambda *_: 1 / 0)
        assert [(c.id, type(c.error)) for c in engine.step()] == [
            (id, ZeroDivisionError) for id in ids[:2]
        ]
    assert [drain(engine)[ids[2]].result.tokens] == alone(target, requests[2])


def test_a_fault_in_goes_on_spares_those_that_share_the_drafters_pass(target, relative):
    gate = type("Asked", (FragileGate,), {"goes_on": lambda _, state, f: not check(state)})("")
    engine = Engine(target, ModelDrafter(relative), gate)
    for first in (1, POISON):
        engine.add(request([first, 2, 3]))
    reasons = {id: chunk.result.finish_reason for id, chunk in drain(engine).items()}
    assert reasons == {0: "max_tokens", 1: "error"}


def test_a_stream_that_is_closed_unread_frees_the_engine(target):
    (engine := Engine(target)).stream([request([1])]).close()
    assert not engine.busy


def test_ctrl_c_is_raised_and_leaves_the_engine_usable(target):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = Engine(target, FunctionDrafter(interrupt), FixedGate(2))
    with pytest.raises(KeyboardInterrupt):
        engine.generate([request([1, 2])])
    assert [engine.generate([request([1, 2], 2)])[0].tokens] == alone(target, request([1, 2], 2))


def test_requests_wait_until_their_caches_fit(target, monkeypatch):
    with pytest.raises(SpecdecError, match=r"may need ([\d,]+) bytes") as refusal:
        Engine(target, cache_bytes=1).add(request([1] * 400, 20))
    each = int(refusal.value.args[0].split()[4].replace(",", ""))
    engine, held, forward = Engine(target, cache_bytes=2 * each + 9), [], target.forward

    def spy(batch, taps=()):
        outputs = forward(batch, taps)
        held.append([rows.cache.nbytes for rows in batch])
        return outputs

    monkeypatch.setattr(target, "forward", spy)
    assert len(engine.generate(request([i] * 400, 20) for i in range(5))) == 5
    assert max(map(len, held)) == 2
    assert each / 3 < max(map(max, held)) <= each


def test_samples_share_one_prefill_and_the_first_is_the_usual_one(target, relative, monkeypatch):
    options = {"max_tokens": 10, "temperature": 1.0, "end_tokens": []}
    prompt, passes = random_tokens(9), spy_on_passes(monkeypatch, target)
    samples = specdec.generate(target, prompt, n=5, **options)
    assert passes == [[9]] + [[1] * 5] * 9
    assert samples[0].tokens == specdec.generate(target, prompt, **options).tokens
    assert len({tuple(sample.tokens) for sample in samples}) == 5
    assert len({sample.tokens[0] for sample in samples}) > 1

    options |= {"drafter": ModelDrafter(relative), "gate": FixedGate(3)}
    _, queued = specdec.generate_batch(target, [[1], prompt], n=4, batch_size=2, **options)
    assert [sample.tokens for sample in queued] == [sample.tokens for sample in samples[:4]]


def test_each_sample_is_what_a_prefill_of_its_own_would_give(family, path):
    target = specdec.load_target(family, weights="f32", kernels=path)
    forked = request(random_tokens(20), 12, sampling=Sampling(1.0), sequence_id="a", n=3)
    ids = ["a", "a\0sample 1", "a\0sample 2"]
    assert alone(target, forked) == [
        alone(target, replace(forked, sequence_id=id, n=1))[0] for id in ids
    ]


@pytest.mark.parametrize("kind", ["plain", "drafted"])
def test_2000_random_adds_cancels_and_failures(llama, relative, native_path, kind):
    target, rng = specdec.load_target(llama, weights="f32", threads=1), random.Random(kind)
    small = specdec.load_target(relative, threads=1)

    def fails_at(length):
        return lambda tokens, logits: logits if len(tokens) < length else 1 / 0

    def random_request():
        prompt = random_tokens(rng.choice([1, 3, 9, 30]), rng.randrange(4))
        fate = [fails_at(len(prompt) + rng.randrange(6))] if rng.random() < 0.15 else []
        sampling, n = Sampling(rng.choice([0.0, 1.0])), rng.choice([1, 1, 1, 3])
        options = {
            "logits_processors": fate,
            "end_tokens": range(0, 64, 9),
            "seed": rng.randrange(3),
            "n": n,
        }
        return request(prompt, rng.randrange(12), sampling=sampling, **options)

    def churn(events):
        drafter = ModelDrafter(small) if kind == "drafted" else None
        prefixes = PrefixCache(target, 300_000)
        engine = Engine(
            target, drafter, FragileGate(""), batch_size=4, prefix_cache=prefixes, prefill_chunk=16
        )
        requests, streamed, ended = {}, defaultdict(list), {}

        def step():
            for chunk in engine.step():
                key = chunk.id, chunk.sample
                assert key not in ended
                streamed[key] += chunk.tokens
                if chunk.result:
                    ended[key] = chunk.result.finish_reason

        for _ in range(events):
            if (event := rng.random()) < 0.7:
                new = random_request()
                requests[engine.add(new)] = new
            elif event < 0.95:
                engine.cancel(rng.choice(list(requests)[-4:] or [0]))
            else:
                with pytest.raises(SpecdecError):
                    engine.add(request([99]))
            for _ in range(rng.randrange(3)):
                step()
        while engine.busy:
            step()
        assert len(ended) == sum(own.n for own in requests.values())
        assert prefixes.nbytes <= 300_000
        return requests, streamed, ended

    def memory():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory()

    churn(10)
    start = memory()
    requests, streamed, ended = churn(2000)
    assert abs(memory() - start) < 4096

    expected = {}
    for (id, sample), reason in ended.items():
        own, tokens = (
            replace(requests[id], logits_processors=(), max_tokens=12, n=3),
            streamed[id, sample],
        )
        whole = expected.get(key := repr(own)) or expected.setdefault(key, alone(target, own))
        whole = whole[sample][: requests[id].max_tokens]
        assert tokens == (whole[: len(tokens)] if reason in ("cancelled", "error") else whole)
        assert reason != "error" or requests[id].logits_processors
    counts = {reason: list(ended.values()).count(reason) for reason in set(ended.values())}
    assert (
        min(counts[reason] for reason in ("cancelled", "error", "end_token", "max_tokens")) > 20
    ), counts
