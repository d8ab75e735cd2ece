"""A reply is split into reasoning, content and calls, wherever its chunks are cut."""

import json

import pytest
from support.dialects import (
    CALLS,
    NAMES,
    SCHEMA,
    TAGS,
    WORDS,
    Speaker,
    random_calls,
    speaker,
    written,
)

from specdec.chat.calls.schemas import Schema
from specdec.chat.channels import Place
from specdec.chat.markers import BREAK, tokenize
from specdec.chat.reading import ReplyReader

SCHEMAS = dict.fromkeys(NAMES, Schema.of(SCHEMA))


def read(model, text, place=Place.START, finish="end_token"):
    """(reasoning, content, calls). A marker with a BREAK in it is spelt in pieces."""
    tokenizer, tokens = model.tokenizer, tokenize(model.tokenizer, text)
    whole = ReplyReader(tokenizer, place, SCHEMAS).add(text.replace(BREAK, ""), tokens, finish)
    reader, deltas, waiting = ReplyReader(tokenizer, place, SCHEMAS), [], []
    for token in tokens:
        waiting.append(token)
        if "\ufffd" not in (piece := tokenizer.decode(waiting)):
            deltas.append(reader.add(piece, waiting))
            waiting = []
    deltas.append(reader.add("", [], finish))
    assert "".join(delta.reasoning for delta in deltas) == whole.reasoning
    assert "".join(delta.content for delta in deltas) == whole.content
    assert [call for delta in deltas for call in delta.calls] == whole.calls
    return whole.reasoning, whole.content, whole.calls


@pytest.mark.parametrize("family", CALLS)
def test_any_call_that_a_template_writes_is_read_back_as_it_was(family):
    for seed in range(15):
        calls = random_calls(seed, WORDS, 1 if family == "llama" else 1 + seed % 2)
        reply = read(speaker(family), written(family, calls))
        assert json.dumps(reply) == json.dumps(["", "", calls])  # where 1 is neither 1.0 nor true


@pytest.mark.parametrize("family", CALLS)
def test_tags_in_values_give_the_same_call_or_none(family):
    exact = 0
    for seed in range(30):
        text = written(family, calls := random_calls(seed, WORDS + TAGS, 1))
        reply = json.dumps(read(speaker(family), text))
        exact += reply == json.dumps(["", "", calls])
        assert reply in (json.dumps(["", "", calls]), json.dumps(["", text.replace(BREAK, ""), []]))
    assert exact >= 24


@pytest.mark.parametrize("family", CALLS)
def test_a_call_that_is_cut_short_is_never_changed(family):
    calls = [("save", {"count": 12, "text": "ab", "unit": "cm"})]
    model = speaker(family)
    tokens = tokenize(model.tokenizer, written(family, calls))
    for length in range(1, len(tokens)):
        text = model.tokenizer.decode(tokens[:length])
        reader = ReplyReader(model.tokenizer, Place.START, SCHEMAS)
        reply = reader.add(text, tokens[:length], "max_tokens")
        assert (reply.content, reply.calls) == (text, [])


def qwen(inner, name="save"):
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


SAVE = qwen(parameter("text", "a"))


@pytest.mark.parametrize("value", ['END = "</parameter>"\nN = 3', f"Write:\n{SAVE}\nand wait", "5"])
def test_a_value_is_whole_and_has_its_schemas_type(value):
    text = qwen(parameter("text", value) + parameter("count", 5) + parameter("exact", "false"))
    arguments = {"text": value, "count": 5, "exact": False}
    assert read(speaker("qwen"), text) == ("", "", [("save", arguments)])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", qwen("<parameter=text>\nOslo\n" + parameter("unit", "cm"))),
        ("qwen", qwen(parameter("text", "a") + parameter("text", "b"))),
        ("qwen", qwen(parameter("text", "a"), name="unknown")),
        ("qwen", f"As in:\n```\n{SAVE}\n```"),
        ("qwen", "A <tool_call> tag opens it."),
        ("qwen", 'Use text.split("<think>") and "</think>".'),
        ("qwen", f"<{BREAK}think>is spelt out"),
        ("hermes", '<tool_call>{"name": "save", "args": {"text": "a"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"n": 1, "n": 2}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"n": NaN}}</tool_call>'),
        ("llama", '{"name": "Ann", "age": 3}'),
    ],
)
def test_what_is_in_doubt_stays_in_the_content(family, text):
    assert read(speaker(family), text) == ("", text.replace(BREAK, ""), [])


def test_a_json_call_may_have_its_values_under_parameters():
    text = '<tool_call>{"name": "save", "parameters": {"text": "a"}}</tool_call>'
    assert read(speaker("hermes"), text)[2] == [("save", {"text": "a"})]


def test_only_the_first_block_is_reasoning_and_a_call_in_it_is_text():
    text = f"I could say {SAVE}.</think>\n\nNo <think>more</think>. {SAVE}"
    expected = (f"I could say {SAVE}.", "No <think>more</think>. ", [("save", {"text": "a"})])
    assert read(speaker("qwen"), f"<think>\n{text}") == expected
    assert read(speaker("qwen"), text, Place.REASONING) == expected


@pytest.mark.parametrize(
    "text",
    [
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        "<|channel>thought\nHm.<channel|>Yes",
        "[THINK]Hm.[/THINK]Yes",
        "<seed:think>Hm.</seed:think>Yes",
        "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes",
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes",
    ],
)
def test_each_family_has_its_own_markers_for_reasoning(text):
    model = Speaker("{# " + text + " #}{{ messages[0].content }}")
    assert read(model, text) == ("Hm.", "Yes", [])
