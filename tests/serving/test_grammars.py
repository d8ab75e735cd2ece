"""Whatever a reply's grammar lets through is read back as calls that fit their schema."""

import copy
import random

import jsonschema
import numpy as np
import pytest
from support.dialects import CALLS, NAMES, SCHEMA, speaker, written

from specdec import SpecdecError
from specdec.chat.calls.schemas import Schema
from specdec.chat.channels import Place
from specdec.chat.reading import ReplyReader
from specdec.serving.grammars import Wanted, reply_grammar

SCHEMAS = dict.fromkeys(NAMES, Schema.of(SCHEMA))


def allows(model, wanted, text, place=Place.START):
    grammar = reply_grammar(model, wanted, place)
    for token in [*model.tokenizer.encode(text), *model.end_tokens]:
        if not grammar.mask()[token]:
            return False
        grammar.advance(token)
    return True


def random_reply(model, grammar, seed):
    """Markers and punctuation are favoured, so that it ends, and meets the awkward cases."""
    rng, tokens = np.random.default_rng(seed), []
    weights = np.where(np.arange(model.vocab_size) < 256, 1.0, 60.0)
    weights[model.tokenizer.encode("\"'\n,]})<\\= 1")] = 30
    while not tokens or tokens[-1] not in model.end_tokens:
        chances = weights * grammar.mask()
        tokens.append(int(rng.choice(len(chances), p=chances / chances.sum())))
        grammar.advance(tokens[-1])
    return tokens


@pytest.mark.parametrize("family", CALLS)
def test_a_forced_call_is_read_back_and_fits_its_schema(family):
    model = speaker(family)
    grammar = reply_grammar(model, Wanted(tools=SCHEMAS, must_call=True), Place.START)
    for seed in range(4):
        tokens = random_reply(model, grammar.start(model, model.end_tokens), seed)
        text = model.tokenizer.decode(tokens[:-1])
        reply = ReplyReader(model.tokenizer, Place.START, SCHEMAS).add(text, tokens, "end_token")
        assert reply.calls and not reply.content, text
        for call in reply.calls:
            jsonschema.validate(call.arguments, SCHEMA)


CALL = '<tool_call>\n{"name": "save", "arguments": {"text": %s}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ("Just an answer", True),
        ("The `<tool_call>` tag", True),
        (f"<think>Is {CALL % 1} right?</think>\n\nNo. " + CALL % '"a"', True),
        ("Here: " + CALL % 1, False),
    ],
)
@pytest.mark.parametrize("has_markers", [True, False], ids=["as tokens", "as text"])
def test_a_strict_tool_binds_only_its_calls(text, is_allowed, has_markers):
    assert allows(speaker("hermes", has_markers), Wanted(tools=SCHEMAS), text) == is_allowed


@pytest.mark.parametrize("family", sorted(CALLS.keys() - {"python"}))
def test_a_strict_tool_allows_what_the_template_writes_and_no_other_type(family):
    model, wanted = speaker(family), Wanted(tools=SCHEMAS)
    for count, is_allowed in ((3, True), ("x", False)):
        text = written(family, [("look_up", {"count": count, "text": "a\n'b'"})])
        assert allows(model, wanted, text) == is_allowed


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen", "<think>Hm.</think>\n\n"),
        ("qwen", ""),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"),
    ],
)
def test_a_schema_lets_the_model_think_first(family, thought):
    start = thought + "<|channel|>final<|message|>" * (family == "harmony")
    wanted = Wanted({"type": "integer"})
    assert [allows(speaker(family), wanted, start + end) for end in ("12", "no")] == [True, False]


@pytest.mark.parametrize("family", ["hermes", "qwen", "gemma", "python"])
def test_a_malformed_schema_is_used_or_refused_in_one_line(family):
    model, rng = speaker(family), random.Random(0)
    odd = [None, True, False, -1, 10**30, 0.5, "", "(", "#", "array", [], [[]], [None], {}]
    odd += [{"$ref": "#"}, {"a": 1}, ["string", {}]]
    keywords = ["type", "properties", "required", "items", "prefixItems", "anyOf", "allOf", "enum"]
    keywords += ["const", "$ref", "pattern", "format", "minLength", "maxItems", "x-guidance"]
    text = written(family, [("save", {"count": 1, "names": ["a"], "place": {}, "text": "b"})])
    for _ in range(30):
        schema = copy.deepcopy(SCHEMA)
        node = rng.choice([schema, schema["$defs"]["place"], *schema["properties"].values()])
        node[rng.choice(keywords)] = rng.choice(odd)
        tools = {"save": Schema.of(schema)}
        reader = ReplyReader(model.tokenizer, Place.START, tools)
        reply = reader.add(text, model.tokenizer.encode(text), "end_token")
        assert reply.calls or reply.content == text
        try:
            reply_grammar(model, Wanted(tools=tools, must_call=True), Place.START)
        except SpecdecError as error:
            assert "\n" not in str(error)
