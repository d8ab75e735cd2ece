"""What a researcher's own drafter, gate or rule is handed."""

import mlx.core as mx
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, softmax
from support.doubles import ScriptedGate, decode
from support.tiny import oracle_logits, random_tokens

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter, SyntheticDrafter
from specdec import AcceptRule, FixedGate, Gate, SpecdecError, check_gate
from specdec.sampling import find_rule
from specdec.speculation.state import pack_state, unpack_state

PROMPT, TREE = random_tokens(7), FixedGate(3, nodes=8, beam=2)


@pytest.mark.parametrize("gate", [TREE, ScriptedGate([2, 0, 0, 0])], ids=["tree", "idle"])
@pytest.mark.parametrize("mixed", [False, True])
def test_on_verify_shows_every_row_with_its_logits_and_taps(target, llama, relative, gate, mixed):
    class Observer(ModelDrafter):
        taps = ("final",)

        def on_verify(self, state, verification):
            seen.append((list(state.context.tokens), verification))

    seen, drafter = [], Observer(relative)
    result = decode(
        target, PROMPT, MixDrafter([drafter]) if mixed else drafter, gate=gate, max_tokens=12
    )
    assert [len(v.tokens) for _, v in seen] == [1] + [r.rows for r in result.rounds]
    assert [v.tokens[row] for _, v in seen for row in v.path] == PROMPT[-1:] + result.tokens[:-1]
    assert any(len(v.path) < len(v.tokens) for _, v in seen)
    for tokens, v in seen:
        texts = {-1: tokens[: -1 - len(v.path)]}
        for row, (token, parent) in enumerate(zip(v.tokens, v.parents, strict=True)):
            texts[row] = [*texts[parent], token]
        np.testing.assert_allclose(v.logits[-1], oracle_logits(llama, texts[row])[-1], atol=2e-3)
        np.testing.assert_allclose(target.network.head(v.taps["final"]), v.logits, atol=1e-4)


@pytest.mark.parametrize("widths", [[0], [0, 0, 2]])
def test_a_gate_reads_the_text_and_the_entropy_even_with_a_step_in_flight(target, llama, widths):
    class Reader(ScriptedGate):
        def plan(self, situation):
            (candidate,) = situation.candidates
            read.append((candidate.context, list(candidate.tokens), candidate.entropy))
            return super().plan(situation)

    read = []
    result = decode(target, PROMPT, SyntheticDrafter(0.7), gate=Reader(widths), temperature=0.5)
    text = PROMPT + result.tokens
    entropies = stats.entropy(softmax(oracle_logits(llama, text), axis=1), axis=1)
    assert [context for context, *_ in read] == [r.context for r in result.rounds]
    for context, tokens, entropy in read:
        assert tokens == text[: context + 1]
        assert entropy == pytest.approx(entropies[context - 1], abs=1e-3)


def test_keep_gets_the_tokens_and_the_features_that_it_asks_for(target, relative):
    class Curious(FixedGate):
        def keep(self, state, drafted, features):
            shown.append(features)
            return drafted

    for wanted in [(), ("entropy",)]:
        shown, gate = [], Curious(1)
        gate.needs_features = wanted
        result = decode(target, PROMPT, ModelDrafter(relative, "f32"), gate=gate, max_tokens=3)
        logits = oracle_logits(relative, PROMPT + result.tokens[:1])[-1]
        assert shown[0].keys() == {"token", "confidence", *wanted}
        assert shown[0]["token"] == [logits.argmax()]
    assert shown[0]["entropy"] == pytest.approx([stats.entropy(softmax(logits))], abs=1e-3)


class Top(AcceptRule):
    """A draft token stands if it is among the target's best `k`."""

    lossy = when_greedy = True

    def __init__(self, k):
        self.k = k

    def accept(self, p, q, draft, rng):
        ranks = [(row > row[token]).sum() for row, token in zip(p, draft, strict=False)]
        count = next((i for i, rank in enumerate(ranks) if rank >= self.k), len(draft))
        return [*draft[:count], rng.pick(p[count])]

    def notes(self, p, q, emitted):
        return {"first": p[0][emitted[0]]}


def test_a_users_rule_decides_greedy_decoding_too(target, llama, relative):
    plain, drafter = decode(target, PROMPT), ModelDrafter(relative)
    assert decode(target, PROMPT, drafter, accept=Top(1)).tokens == plain.tokens
    lenient = decode(target, PROMPT, drafter, accept=Top(3))
    text = PROMPT + lenient.tokens
    p = softmax(oracle_logits(llama, text), axis=1)
    ranks = [(p[i - 1] > p[i - 1, text[i]]).sum() for i in range(len(PROMPT), len(text))]
    assert 0 < max(ranks) < 3
    for r in filter(lambda r: r.drafted, lenient.rounds):
        assert r.notes["first"] == pytest.approx(p[r.context, text[r.context + 1]], abs=1e-3)


def test_check_gate_proves_or_refutes_a_users_rule():
    class Redraws(Top):
        """Sampling, it ignores the draft. Greedy, it is `Top`."""

        def accept(self, p, q, draft, rng):
            is_greedy = getattr(rng, "_greedy", False)
            return super().accept(p, q, draft, rng) if is_greedy else [rng.pick(p[0])]

    check_gate(FixedGate(3), [Redraws(1)])
    with pytest.raises(SpecdecError, match="Redraws changes the text at temperature 0"):
        check_gate(FixedGate(3), [Redraws(2)])
    with pytest.raises(SpecdecError, match="accept=Top"):
        check_gate(FixedGate(3), [Top(1)])


def test_check_gate_also_tries_drafts_that_were_not_sampled():
    class Hasty(AcceptRule):
        def accept(self, p, q, draft, rng):
            if q[0].max() == 1 and draft[0] == p[0].argmax():
                return [draft[0], rng.pick(p[1])]
            return find_rule("ratio").accept(p, q, draft, rng)

    with pytest.raises(SpecdecError, match="Hasty moves the chance"):
        check_gate(FixedGate(3), [Hasty()])


@pytest.mark.parametrize("planned", [[], 3])
def test_a_gate_that_plans_no_list_of_widths_is_named(planned):
    with pytest.raises(SpecdecError, match="a width for each"):
        check_gate(type("Broken", (Gate,), {"plan": lambda *_: planned})(3))


def test_a_lossy_rule_is_never_shown_a_token_that_the_grammar_forbids(target, relative):
    options = {"regex": "[ab]{8}", "temperature": 0.8, "end_tokens": None, "accept": Top(3)}
    text = decode(target, PROMPT, ModelDrafter(relative), **options).text
    assert (len(text), text.strip("ab")) == (8, "")


@pytest.mark.parametrize("emitted", [[], [64], [1.5], [-1, 3], [0] * 9])
def test_a_rule_that_breaks_its_contract_is_named(target, emitted):
    rule = type("Broken", (Top,), {"accept": lambda *_: emitted})(1)
    with pytest.raises(SpecdecError, match="The rule Broken gave"):
        decode(
            target,
            [1, 1, 1],
            type("Ones", (NgramDrafter,), {"propose": lambda *_: specdec.Draft([1])})(),
            accept=rule,
        )


class Learner(Gate):
    def __init__(self):
        super().__init__(3)
        self.rounds = {(0, "all"): 0}

    def plan(self, situation):
        return [self.rounds[0, "all"] % 3]

    def observe(self, state, drafted, accepted):
        self.rounds[0, "all"] += 1

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, saved):
        self.rounds = saved["rounds"]


def test_check_gate_allows_learning_that_is_in_the_state_dict_and_undoes_it():
    check_gate(gate := Learner(), ["match"])
    assert gate.rounds == {(0, "all"): 0}
    with pytest.raises(SpecdecError, match="came again"):
        check_gate(type("Forgetful", (Learner,), {"load_state_dict": lambda *_: None})())
    with pytest.raises(SpecdecError, match="holds a object"):
        check_gate(
            type(
                "Opaque", (Learner,), {"state_dict": lambda s: {"rounds": s.rounds, "x": object()}}
            )()
        )


def test_learned_state_is_stored_whole():
    plain = {1: [None, True, 0.1, float("inf")], (2, "a"): {"dict": {3, 4}}, "t": ((), "é")}
    arrays = {"n": np.arange(6, dtype=np.int16).reshape(2, 3).T, "m": mx.array([0.3], mx.bfloat16)}
    found = unpack_state(*pack_state(plain | arrays | {"scalar": np.float32(2)}))
    for name, array in arrays.items():
        own = found.pop(name)
        assert (type(own), own.dtype, own.tolist()) == (type(array), array.dtype, array.tolist())
    assert found == plain | {"scalar": 2.0}


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "top_k": 3, "repetition_penalty": 2.0}]
)
def test_logprobs_are_of_the_raw_logits_whatever_the_drafter(target, llama, relative, options):
    plain = decode(target, PROMPT, logprobs=3, **options)
    rows = log_softmax(oracle_logits(llama, PROMPT + plain.tokens), axis=1)[len(PROMPT) - 1 : -1]
    assert [own.token for own in plain.logprobs] == plain.tokens
    for own, row in zip(plain.logprobs, rows, strict=True):
        assert list(own.top) == np.argsort(-row)[:3].tolist()
        expected = [row[own.token], *row[list(own.top)], stats.entropy(np.exp(row))]
        assert [own.logprob, *own.top.values(), own.entropy] == pytest.approx(expected, abs=2e-3)

    options = options | {"drafter": ModelDrafter(relative), "gate": TREE, "end_tokens": []}
    chunks = specdec.stream(target, PROMPT, logprobs=3, max_tokens=24, **options)
    drafted = [own for chunk in chunks for own in chunk.logprobs]
    if target.exact:
        assert drafted == plain.logprobs
    assert [own.logprob for own in drafted] == pytest.approx(
        [o.logprob for o in plain.logprobs], abs=1e-4
    )
