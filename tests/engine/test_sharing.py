"""Requests that share an engine do not hold each other up."""

from support.doubles import decode, drain, spy_on_passes
from support.tiny import random_tokens

import specdec
from specdec import Engine, Request, Sampling


def passes_to_first_token(engine, id, before_each=lambda: None):
    for count in range(1, 100):
        before_each()
        if any(chunk.id == id for chunk in engine.step()):
            return count
    return None


def test_a_short_prompt_starts_while_long_ones_are_read(target):
    engine = Engine(target, prefill_chunk=16)
    for seed in range(3):
        engine.add(Request(random_tokens(400, seed), 1))
    engine.step()
    assert passes_to_first_token(engine, engine.add(Request([7, 8, 9], 1))) <= 2


def test_short_prompts_never_starve_a_long_one(target):
    engine = Engine(target, prefill_chunk=16)
    long = engine.add(Request(random_tokens(160), 1))
    assert passes_to_first_token(engine, long, lambda: engine.add(Request([7] * 9, 1))) <= 20


def test_a_prompt_takes_fewer_rows_beside_a_stream_and_gets_the_same_tokens(target, monkeypatch):
    expected = decode(target, prompt := random_tokens(100), max_tokens=4).tokens
    engine = Engine(target, prefill_chunk=32, prefill_beside=8)
    engine.add(Request([1], 6, end_tokens=()))
    engine.step()
    passes, long = spy_on_passes(monkeypatch, target), engine.add(Request(prompt, 4, end_tokens=()))
    assert drain(engine)[long].result.tokens == expected
    assert max(sum(rows) for rows in passes if len(rows) > 1) == (9 if target.exact else 33)
    assert [32] in passes or not target.exact  # once it is alone


def test_samples_that_are_asked_in_parts_are_the_same(target):
    def samples(n, first):
        request = Request([1, 2], 8, Sampling(1.0), n=n, first_sample=first)
        return [result.tokens for result in Engine(target).generate([request])]

    assert samples(2, 0) + samples(3, 2) == samples(5, 0)


def test_a_started_grammar_is_not_compiled_again(target, monkeypatch):
    options = {"n": 4, "temperature": 1.0}
    expected = specdec.generate(target, [1], regex="[a-z]{5}", **options)
    started = specdec.Grammar(regex="[a-z]{5}").start(target, target.end_tokens)
    monkeypatch.delattr("specdec.engine.grammar.LLMatcher")
    results = specdec.generate(target, [1], constraint=started, **options)
    assert [result.text for result in results] == [result.text for result in expected]
