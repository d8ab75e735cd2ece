"""What drafters are told, what is timed, and what outlives a generation."""

import gc
import time
import weakref

import mlx.core as mx
import numpy as np
import pytest
from support.doubles import FunctionDrafter, ScriptedGate, decode, spy_on_passes, trace
from support.tiny import random_tokens

import specdec
from drafters import ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec import FixedGate, Rows
from specdec.costs.store import cost_key
from specdec.engine import Engine, Request

pytestmark = pytest.mark.slow_on_stock

PROMPT = random_tokens(7)


def test_plain_steps_are_queued_before_their_input_is_read(target, monkeypatch):
    lazy, forward = [], target.forward

    def spy(batch, taps=()):
        lazy.append(isinstance(batch[0].tokens, mx.array))
        return forward(batch, taps)

    monkeypatch.setattr(target, "forward", spy)
    decode(target, PROMPT, max_tokens=5)
    assert lazy == [False, False, True, True, True]
    lazy.clear()
    silent = FunctionDrafter(lambda *_: [])
    result = decode(target, PROMPT, silent, gate=ScriptedGate([0, 0, 2]), max_tokens=9)
    assert [r.width for r in result.rounds] == [0, 0, 2, 0, 0, 2, 0, 0]
    assert lazy == [False, *[False, True, False] * 2, False, True]


def test_width_zero_is_one_row_a_token_and_no_drafting(target, relative, monkeypatch):
    drafter = ModelDrafter(relative)
    drafter.attach(target)
    passes, drafts = spy_on_passes(monkeypatch, target), spy_on_passes(monkeypatch, drafter.model)
    decode(target, PROMPT, drafter, width=0)
    assert passes == [[7]] + [[1]] * 23
    assert drafts == []


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "repetition_penalty": 1.5}])
def test_a_paused_drafter_does_not_go_stale(target, llama, options):
    drafter, gate = ModelDrafter(llama, weights="f32"), ScriptedGate([4, 0, 0, 0, 4])
    result = decode(target, PROMPT, drafter, gate=gate, max_tokens=60, **options)
    assert [r.drafted for r in result.rounds[:5]] == [4, 0, 0, 0, 4]
    assert all(r.accepted == r.drafted for r in result.rounds)


def test_a_drafter_hears_of_every_kept_row_with_its_taps(target):
    class Listener(SyntheticDrafter):
        taps = (0, "final")

        def commit(self, state, tokens, taps):
            heard.append((list(tokens), taps))

        def propose(self, state, width):
            assert [token for tokens, _ in heard for token in tokens] == state.tokens[:-1]
            return super().propose(state, width)

    heard = []
    engine = Engine(target, Listener(0.6), ScriptedGate([3, 0, 0, 2]), prefill_chunk=4)
    engine.generate([Request(PROMPT, 30, end_tokens=[])])
    tokens = [token for tokens, _ in heard for token in tokens]
    assert len(tokens) > 30
    (fresh,) = target.forward([Rows(target.new_cache(), tokens)], Listener.taps)
    for tap in Listener.taps:
        np.testing.assert_allclose(
            np.vstack([t[tap] for _, t in heard]), fresh.taps[tap], atol=1e-4
        )


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_nothing_leaks_from_one_prompt_to_the_next(target, relative, kind):
    drafter = NgramDrafter(1) if kind == "ngram" else ModelDrafter(relative)
    drafter.attach(target)
    curves = {1: {1: 1.0, 9: 3.0}, 1024: {1: 1.0, 9: 3.0}}
    cheap = {1024: {1: 0.1, 8: 0.8}}
    costs = specdec.CostTable(cost_key(target), curves, {drafter.cost_key: cheap})
    gate = specdec.CostGate(memory=0)
    options = {"drafter": drafter, "gate": gate, "costs": costs, "max_tokens": 50}

    alone = trace(decode(target, PROMPT, **options))
    assert len({width for width, *_ in alone}) > 1
    assert trace(decode(target, PROMPT, **options)) == alone
    decode(target, random_tokens(30, seed=1), **options)
    assert trace(decode(target, PROMPT, **options)) == alone
    abandoned = specdec.stream(target, PROMPT, end_tokens=[], **options)
    assert len([next(abandoned) for _ in range(4)]) == 4
    assert trace(decode(target, PROMPT, **options)) == alone


def test_memory_is_flat_and_caches_die(target, relative, monkeypatch):
    drafter, caches, memory = ModelDrafter(relative), [], []
    drafter.attach(target)
    for model in (target, drafter.model):

        def watched(new_cache=model.new_cache):
            caches.append(weakref.ref(cache := new_cache()))
            return cache

        monkeypatch.setattr(model, "new_cache", watched)

    gc.collect()
    gc.disable()  # a cache must die at once, not when the collector next finds a cycle
    try:
        for i in range(30):
            options = {"gate": FixedGate(3), "max_tokens": 20, "end_tokens": []}
            chunks = specdec.stream(target, random_tokens(20, i), drafter=drafter, **options)
            list(zip(range(3 if i % 3 else 99), chunks, strict=False))
            chunks.close()
            mx.synchronize()
            memory.append(mx.get_active_memory())
    finally:
        gc.enable()
    assert max(memory) - memory[0] < 4096
    assert len(caches) == 60
    assert not any(cache() for cache in caches)


@pytest.mark.parametrize("phase", ["draft_ms", "verify_ms"])
@pytest.mark.cpu_only("its slow operator is quick on a GPU")
def test_lazy_work_is_billed_to_its_own_phase(target, monkeypatch, phase):
    def slow_zero():
        return (mx.random.uniform(shape=(1 << 21,)).sum() < 0).astype(mx.int32)

    def slow_forward(batch, taps=(), forward=target.forward):
        return [type(out)(out.logits + slow_zero(), out.taps) for out in forward(batch, taps)]

    if phase == "verify_ms":
        monkeypatch.setattr(target, "forward", slow_forward)
    drafter = FunctionDrafter(lambda *_: slow_zero()[None] if phase == "draft_ms" else [0])
    started = time.perf_counter()
    result = decode(target, PROMPT, drafter, max_tokens=12)
    wall = time.perf_counter() - started
    assert np.median([getattr(r, phase) / r.total_ms for r in result.rounds]) > 0.6
    assert 0.7 * wall < result.prefill_seconds + result.decode_seconds <= wall


def test_the_drafters_start_and_on_verify_are_timed_as_drafting(target, monkeypatch):
    class Slow(NgramDrafter):
        def start(self, context):
            now[0] += 5
            return super().start(context)

        def on_verify(self, state, verification):
            now[0] += 1

    now = [0.0]
    monkeypatch.setattr("specdec.engine.timing.perf_counter", lambda: now[0])
    result = decode(target, PROMPT, Slow(), width=0, max_tokens=4)
    assert (result.prefill_seconds, result.first_token_seconds) == (0, 0)
    assert [(r.draft_ms, r.total_ms) for r in result.rounds] == [(7000, 7000), *[(1000, 1000)] * 2]


@pytest.mark.parametrize("drafter", [None, FunctionDrafter(lambda _, width: [0] * width)])
def test_a_slow_caller_is_charged_to_every_round_alike(target, monkeypatch, drafter):
    now = [0.0]
    monkeypatch.setattr("specdec.engine.timing.perf_counter", lambda: now[0])
    options = {"drafter": drafter, "gate": FixedGate(2), "max_tokens": 5, "end_tokens": []}
    for chunk in specdec.stream(target, PROMPT, **options):
        now[0] += 1
        result = chunk.result
    assert [r.total_ms for r in result.rounds] == [1000] * 4
