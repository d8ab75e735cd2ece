"""Under a grammar, every drafter, tree and rule gives what masked plain decoding gives."""

import itertools
import json
import re
from collections import defaultdict

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import softmax
from support.doubles import FunctionDrafter, decode, drain
from support.tiny import oracle_logits, write_checkpoint, write_tokenizer

import specdec
from drafters import ModelDrafter, NgramDrafter, RecyclingDrafter, SyntheticDrafter
from specdec import Constraint, Draft, Engine, FixedGate, Grammar, Request, Sampling, SpecdecError
from specdec.sampling import Sampler, verdicts
from specdec.sampling.outcomes import outcomes

pytestmark = pytest.mark.slow_on_stock

PATTERN = r"[a-h]{2,9}:name [A-F]{1,6}(:age [0-8]{2})+"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "legs": {"enum": [2, 4, 100]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}
FREE = {"end_tokens": None, "max_tokens": 60}


def test_greedy_text_is_the_best_allowed_token_at_each_step(target, llama):
    words = ["cab", "cat", "dog", "dot:go"]
    text, tokens = "", [1, 2]
    while text not in words:
        allowed = {target.tokenizer.encode(w[len(text)])[0] for w in words if w.startswith(text)}
        tokens.append(max(allowed, key=oracle_logits(llama, tokens)[-1].__getitem__))
        text = target.tokenizer.decode(tokens[2:])
    result = decode(target, [1, 2], regex="|".join(words), **FREE)
    assert (result.text, result.finish_reason) == (text, "end_token")


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.2, "top_k": 5, "repetition_penalty": 1.3}]
)
@pytest.mark.parametrize(
    "gate", [FixedGate(4), FixedGate(3, nodes=12, beam=3)], ids=["chain", "tree"]
)
def test_every_drafter_gives_plain_decodings_text(target, relative, gate, options):
    options = options | FREE | {"regex": PATTERN}
    drafters = [ModelDrafter(relative), NgramDrafter(1), RecyclingDrafter(), SyntheticDrafter(0.7)]
    for prompt in ([1], [9, 4]):
        plain = decode(target, prompt, **options)
        assert re.fullmatch(PATTERN, plain.text) or plain.finish_reason == "max_tokens"
        for drafter in drafters:
            assert decode(target, prompt, drafter, gate=gate, **options).tokens == plain.tokens


@pytest.mark.parametrize("rule", ["match", "ratio", "block", "typical"])
def test_samples_fit_the_schema(tmp_path, rule):
    write_tokenizer(write_checkpoint(tmp_path, vocab_size=260), letters=None)
    target = specdec.load_target(tmp_path, weights="f32")
    options = FREE | {"json_schema": SCHEMA, "temperature": 1.0, "accept": rule, "n": 6}
    animals = [json.loads(r.text) for r in decode(target, [5], ModelDrafter(target), **options)]
    assert all(list(a) == ["name", "legs"] and len(a["name"]) <= 5 for a in animals)
    assert {a["legs"] for a in animals} <= {2, 4, 100}
    assert len({a["name"] for a in animals}) > 1


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "n": 2}])
def test_a_step_that_is_launched_early_takes_its_own_mask(target, options):
    options = FREE | {"regex": "([ab][cd][ef]){4}forced[g-z]{9}", "n": 1} | options
    waiting = decode(target, [1], logits_processors=[lambda _, logits: logits], **options)
    for early, late in zip(decode(target, [1], **options), waiting, strict=True):
        assert early.tokens == late.tokens and re.fullmatch(options["regex"], early.text)
        # The first forced token comes from a step that was under way.
        assert [sum(r.notes["forced"] for r in x.rounds) for x in (early, late)] == [5, 6]


def test_forced_tokens_share_a_pass_and_need_no_drafter(target):
    never = type("Never", (NgramDrafter,), {"propose": lambda *_: 1 / 0})()
    for drafter in (None, never):
        result = decode(target, [1], drafter, regex="[ab]: forced", **FREE)
        assert [(r.rows, r.emitted, r.notes["forced"]) for r in result.rounds] == [(9, 9, 8)]
        assert {piece.kind for piece in result.pieces} == {"plain"}
    cut = decode(target, [1], regex="[ab]: forced", end_tokens=None, max_tokens=5)
    assert (cut.text[1:], cut.finish_reason) == (": fo", "max_tokens")


def test_a_forbidden_token_is_noted_as_the_drafters_miss(target):
    (z,) = target.tokenizer.encode("z", add_special_tokens=False)
    drafter = FunctionDrafter(lambda state, width: [z])
    rounds = decode(target, [1], drafter, regex="[ab]{3}z[ab]{2}", **FREE).rounds
    notes = [(r.accepted, r.notes["forced"], r.notes["forbidden"]) for r in rounds[:3]]
    assert notes == [(0, 0, 1), (0, 0, 1), (1, 1, 0)]


class Automaton(Constraint):
    """Over three tokens. What it allows depends on the last, and 1 forces 2."""

    def __init__(self):
        self.tokens = [1]

    def mask(self):
        return np.array([[1, 1, 0], [0, 0, 1], [1, 0, 1]], bool)[self.tokens[-1]]

    def advance(self, token):
        assert self.mask()[token]
        self.tokens.append(token)

    def rollback(self, count):
        del self.tokens[-count:]

    def __len__(self):  # which must not make it count as absent
        return len(self.tokens) - 1


class Enumerated:
    """Sends every draw of the real engine through one `Rng`, so that all can be gone through."""

    def __init__(self, monkeypatch):
        def sample(sampler, logits, last_position):
            probs = np.array(sampler._kernels.probs(logits, sampler._filters), float)
            return mx.array([self.rng.pick(row) for row in probs], mx.int32)

        def race(sampler, logits, keys, filters, count):
            left, drawn = np.exp(np.array(logits[0], float)), []
            while len(drawn) < count:
                drawn.append(self.rng.pick(left))
                left[drawn[-1]] = 0
            return [drawn]

        monkeypatch.setattr(Sampler, "_sample", sample)
        monkeypatch.setattr(Sampler, "_race", race)
        monkeypatch.setattr(verdicts, "KeyedRng", lambda *_: self.rng)

    def distribution(self, engine, request):
        def run(rng):
            self.rng = rng
            id = engine.add(request)
            return tuple(drain(engine)[id].result.tokens)

        found = defaultdict(float)
        for chance, tokens in outcomes(run):
            found[tokens] += chance
        return found


class Unaware(specdec.Drafter):
    """Samples with no regard for the grammar."""

    def propose(self, context, width):
        tokens = []
        for _ in range(width):
            logits = mx.array(np.roll([[0.5, -0.4, 0.1]], [*context.tokens, *tokens][-1]))
            tokens.append(int(context.sampler.draw(logits, context.tokens, tokens)))
        return Draft(tokens, drawn=True)


class UnawareTree(specdec.Drafter):
    """Likewise, with two siblings and a child for the second, and a scratch row."""

    def propose(self, context, width):
        def draw(path, count):
            logits = mx.array(np.roll([[0.5, -0.4, 0.1]], [*context.tokens, *path][-1]))
            return context.sampler.draw_siblings(logits, context.tokens, [path], count)[0]

        tokens = draw([], 2)
        tokens += draw(tokens[1:], 1) if width > 1 else []
        parents = [-1, -1, 1][: len(tokens)]
        return Draft(tokens, parents=parents, drawn=True, scratch=Draft([1, 1]))


@pytest.mark.parametrize("rule", ["match", "ratio", "block", "recursive", "traversal"])
def test_each_rule_samples_the_masked_distribution_exactly(tmp_path, monkeypatch, rule):
    folder = write_checkpoint(tmp_path, vocab_size=3, num_hidden_layers=1)
    target, length = (
        specdec.load_target(folder, weights="f32", threads=1),
        5 if rule in ("ratio", "block") else 4,
    )
    expected = {}
    for text in itertools.product(range(3), repeat=length):
        masks = np.array([[1, 1, 0], [0, 0, 1], [1, 0, 1]], bool)[[1, *text[:-1]]]
        if masks[range(length), text].all():
            logits = oracle_logits(folder, [0, *text[:-1]]).astype(float)
            p = softmax(np.where(masks, logits / 1.5, -np.inf), axis=1)
            expected[text] = p[range(length), text].prod()
    drafter = UnawareTree() if rule in ("recursive", "traversal") else Unaware()
    engine = Engine(target, drafter, FixedGate(3), accept=rule)
    request = Request([0], length, Sampling(1.5), end_tokens=[], constraint=Automaton())
    assert Enumerated(monkeypatch).distribution(engine, request) == pytest.approx(
        expected, abs=1e-5
    )


def test_a_drawn_token_that_leads_to_a_dead_end_is_still_verified(tmp_path, monkeypatch):
    class Trap(Automaton):
        def mask(self):
            return super().mask() & (self.tokens[-2:] != [2, 0])

    folder = write_checkpoint(tmp_path, vocab_size=3, num_hidden_layers=1)
    target = specdec.load_target(folder, weights="f32", threads=1)
    request = Request([0], 3, Sampling(1.5), end_tokens=[], constraint=Trap())
    engines = [Engine(target, own, FixedGate(3), accept="ratio") for own in (None, Unaware())]
    plain, drafted = (Enumerated(monkeypatch).distribution(e, request) for e in engines)
    assert (2, 0) in plain
    assert drafted == pytest.approx(plain, abs=1e-5)


def test_an_end_token_that_is_also_text_cannot_cut_the_output_short(target):
    ends = [0, *target.tokenizer.encode(":")]
    for seed in range(8):
        options = {"end_tokens": ends, "temperature": 50.0, "seed": seed}
        assert decode(target, [1], regex="a[:b]c", **options).text == "abc"


def test_a_dead_end_fails_one_request_and_only_if_it_is_reached(target):
    class Trap(Automaton):
        def mask(self):
            return np.full(64, self.tokens[-1] != self.trap)

    plain = decode(target, [1]).tokens
    unused = min(set(range(2, 64)) - set(plain))
    engine = Engine(
        target,
        type("Lure", (NgramDrafter,), {"propose": lambda *_: Draft([unused])})(),
        FixedGate(2),
    )
    for trap in (unused, plain[3]):
        (constraint := Trap()).trap = trap
        engine.add(Request([1], 24, end_tokens=[], constraint=constraint))
    spared, trapped = (chunk for _, chunk in sorted(drain(engine).items()))
    assert spared.result.tokens == plain
    assert trapped.result.tokens == plain[: plain.index(plain[3]) + 1]
    assert "allows no token" in str(trapped.error)


@pytest.mark.parametrize(
    ("grammar", "fault"),
    [
        ({"json_schema": {"type": "strng"}}, "Invalid type: strng"),
        ({"json_schema": {"$ref": "#/nope"}}, "/nope"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json_schema": {"type": "string", "pattern": "a("}}, r"unclosed group, in a\("),
        ({"json_schema": {"const": {1j}}}, "not JSON serializable"),
        ({"json_schema": "schema.json"}, "must be an object"),
        ({"regex": "(a$"}, r"unclosed group, in \(a"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"json_schema": {"enum": [1, 2**63 + 1]}}, "past 2"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"regex": ""}, "not empty"),
        ({"regex": "a", "json_schema": {}}, "exactly one"),
    ],
    ids=ascii,
)
def test_a_bad_grammar_gets_one_line_that_names_the_fault(grammar, fault):
    with pytest.raises(SpecdecError, match=fault) as refusal:
        Grammar(**grammar)
    assert "\n" not in str(refusal.value)
