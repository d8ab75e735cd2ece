from dataclasses import replace

import pytest
from support.doubles import decode
from support.tiny import oracle_logits

from drafters import NgramDrafter
from specdec import FixedGate
from specdec.engine import Engine, Request
from specdec.prompts import Conversation
from specdec.runs.compare import LiveArm, compare, find_divergence
from specdec.sampling import Sampling

SETTINGS = Request([], 6, Sampling(temperature=1.0), end_tokens=[])
CONVERSATIONS = [Conversation(name, "", ("hello",)) for name in "abc"]


def run(target, conversations):
    engine = Engine(target, NgramDrafter(), FixedGate(2), batch_size=1)
    return [pair for (pair,) in compare([LiveArm(engine, SETTINGS)], conversations)]


def test_the_arms_alternate_after_a_warm_up(target, monkeypatch):
    order, generate = [], Engine.generate

    def spy(self, requests):
        order.append("drafted" if self.drafter else "plain")
        return generate(self, requests)

    monkeypatch.setattr(Engine, "generate", spy)
    run(target, CONVERSATIONS)
    assert order == ["plain", "drafted", "plain", "drafted", "drafted", "plain", "plain", "drafted"]


def test_a_prompts_sample_depends_on_its_id_and_not_on_the_order(target):
    forwards, backwards = (
        [tuple(pair.drafted.tokens) for pair in run(target, order)]
        for order in (CONVERSATIONS, CONVERSATIONS[::-1])
    )
    assert forwards == backwards[::-1]
    assert len(set(forwards)) == 3


def test_a_second_turn_follows_the_plain_answer(target):
    first, second = run(target, [Conversation("a", "", ("one", "two"))])
    history = target.tokenizer.encode(f"u:one a:{first.plain.text} u:two a:")
    assert second.plain.prompt_tokens == second.drafted.prompt_tokens == history


def test_a_divergence_is_located_with_its_logit_gap(target, llama):
    plain = decode(target, [1, 2])
    wrong = (plain.tokens[3] + 1) % 64
    fork = find_divergence(target, plain, replace(plain, tokens=[*plain.tokens[:3], wrong]))
    logits = oracle_logits(llama, [1, 2, *plain.tokens[:3]])[-1]
    assert fork == {"position": 3, "logit_gap": pytest.approx(logits.max() - logits[wrong], 1e-3)}


def test_a_conversation_that_outgrows_the_context_ends_early_and_the_run_goes_on(target):
    long = Conversation("long", "", ("a" * 1012, "b", "c"))
    pairs = run(target, [long, *CONVERSATIONS[:1]])
    assert [(pair.conversation.prompt_id, pair.turn) for pair in pairs] == [("long", 0), ("a", 0)]
