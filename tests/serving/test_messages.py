import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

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


def test_a_stop_string_counts_only_in_the_answer(scripted):
    scripted.say("The Q: is hard.</think>It is 12. Q: next")
    message = scripted.chat(stop=[" Q:"], **THINKS).choices[0].message
    assert (message.reasoning, message.content) == ("The Q: is hard.", "It is 12.")


def test_a_continued_message_goes_on_where_it_stood(scripted):
    def go_on(begun, rest, **options):
        scripted.say(rest)
        chat = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": begun}]
        message = scripted.chat(messages=chat, max_tokens=40, **options).choices[0].message
        return getattr(message, "reasoning", ""), message.content

    assert go_on("<think>Five", " and seven.</think>12") == (" and seven.", "12")
    assert go_on("It is", " <think>12") == ("", " <think>12")
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1, 2]}}}
    assert go_on("[1", "no", response_format=schema) == ("", ", 2]")


class Weather(pydantic.BaseModel):
    city: Literal["Oslo"]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Weather"}}]
)
def test_a_forced_strict_tool_is_called_whatever_the_model_would_say(scripted, choice):
    scripted.say("No call.")
    tools = [openai.pydantic_function_tool(Weather)]
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    (made,) = scripted.chat(tools=tools, max_tokens=200, **options).choices
    assert (made.finish_reason, arguments(made.message)) == ("tool_calls", [{"city": "Oslo"}])
    assert re.fullmatch("[A-Za-z0-9]{9}", made.message.tool_calls[0].id)


def test_reasoning_effort_sets_the_templates_variables(server):
    def length(**options):
        return server.chat(max_tokens=1, **options).usage.prompt_tokens

    assert length(reasoning_effort="none") == length()
    assert length(reasoning_effort="low") == length() + len("low") + len(["<think>", "\n"])


def test_fields_that_change_no_token_are_taken(server):
    part = {"type": "text", "text": "hi"}
    answer = {"role": "assistant", "content": "Yes"}
    chat = [{"role": "user", "content": [part]}, answer, {"role": "user", "content": "So"}]
    expected = server.chat(messages=chat).choices[0].message
    part["cache_control"] = {"type": "ephemeral"}
    answer |= {"parsed": {}, "provider_specific_fields": {}, "annotations": [], "tool_calls": []}
    labels = {"metadata": {"run": "1"}, "service_tier": "auto", "modalities": ["text"]}
    labels |= {"prompt_cache_key": "a", "safety_identifier": "b", "store": False}
    assert server.chat(messages=chat, **labels).choices[0].message == expected
