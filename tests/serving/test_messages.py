import json
from itertools import pairwise

import numpy as np
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import specdec
from specdec.serving.messages import MessageParser
from specdec.serving.reasoning import AfterReasoning

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"x": %d}}\n</tool_call>'
THINKS = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}, "max_tokens": 200}


def arguments(message):
    return [json.loads(call.function.arguments) for call in message.tool_calls]


def test_tool_calls_go_out_and_their_results_come_back(scripted):
    scripted.say(f"{CALL % 1}\n{CALL % 2}")
    (choice,) = scripted.chat(tools=TOOLS, max_tokens=200).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert arguments(choice.message) == [{"x": 1}, {"x": 2}]

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "3"}
    messages = [{"role": "user", "content": "hi"}, choice.message.model_dump(), result]
    scripted.say("It is 3")
    assert scripted.chat(messages=messages, tools=TOOLS).choices[0].message.content == "It is 3"


def test_the_clients_own_helper_joins_streamed_calls(scripted, model):
    scripted.say(f"Well {CALL % 1}{CALL % 2}")
    messages = [{"role": "user", "content": "hi"}]
    chunks = scripted.chat(messages=messages, tools=TOOLS, max_tokens=200, stream=True)

    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    message = state.get_final_completion().choices[0].message
    assert (message.content, arguments(message)) == ("Well ", [{"x": 1}, {"x": 2}])


def test_without_parallel_calls_it_stops_at_the_first(scripted):
    scripted.say(CALL % 1 + CALL % 2)
    (choice,) = scripted.chat(tools=TOOLS, parallel_tool_calls=False, max_tokens=200).choices
    assert (choice.finish_reason, arguments(choice.message)) == ("tool_calls", [{"x": 1}])


@pytest.mark.parametrize(
    ("text", "tools"),
    [
        ("<tool_call>{oops</tool_call>", TOOLS),
        ("<tool_call>[1]", TOOLS),
        (CALL % 1, []),
        ("<to", []),
    ],
)
def test_what_is_no_call_stays_text(scripted, text, tools):
    scripted.say(text)
    (choice,) = scripted.chat(tools=tools, max_tokens=200).choices
    assert (choice.message.content, choice.message.tool_calls) == (text, None)


@pytest.mark.parametrize("opened_by", ["model", "template"])
def test_reasoning_is_apart_from_the_answer(scripted, opened_by):
    scripted.say("<think>\n" * (opened_by == "model") + "Hm.</think>\n\nYes")
    message = (
        scripted.chat(**THINKS if opened_by == "template" else {"max_tokens": 50})
        .choices[0]
        .message
    )
    assert (message.reasoning, message.content) == ("Hm.", "Yes")


def test_a_schema_starts_after_the_reasoning(scripted):
    scripted.say("Hm.</think>no JSON")
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"const": "<tool_call>"}},
    }
    message = scripted.chat(response_format=wanted, **THINKS).choices[0].message
    assert (message.reasoning, message.content) == ("Hm.", '"<tool_call>"')


def test_the_constraint_rolls_back_across_the_marker(model):
    own = AfterReasoning(specdec.Grammar(regex="ab")).start(model, model.end_tokens)
    masks = []
    for token in model.tokenizer.encode("x</think>ab"):
        masks.append(own.mask().copy())
        own.advance(token)
    assert [int(mask.sum()) for mask in masks] == [258, 258, 1, 1]
    for count, place in [(1, 3), (2, 1)]:
        own.rollback(count)
        assert (own.mask() == masks[place]).all()


@pytest.mark.parametrize("seed", range(10))
def test_where_the_chunks_are_cut_changes_nothing(model, seed):
    text = f"<think> a < b </think> so <tool {CALL % 7} done <"
    cuts = [0, *sorted(np.random.default_rng(seed).integers(0, len(text), 12)), len(text)]
    parser = MessageParser(model.tokenizer, specdec.Request([5]), TOOLS)
    deltas = [parser.add(text[a:b], i == 12) for i, (a, b) in enumerate(pairwise(cuts))]
    joined = ["".join(delta.get(name, "") for delta in deltas) for name in ("reasoning", "content")]
    assert (joined, parser.calls) == (["a < b ", "so <tool done <"], 1)
