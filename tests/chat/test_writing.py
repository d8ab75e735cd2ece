"""The model gets the chat that was meant, or there is a refusal."""

import pytest
from support.dialects import END, TOOLS, Speaker, calling, speaker

from specdec import SpecdecError
from specdec.chat.encoding import encode_prompt

TURNS = "{% for m in messages %}CHECK{{ m.role }}: {{ m.content }};{% endfor %}"
GO = {"role": "user", "content": "Go"}
CALLS = calling([("save", {"text": "one"}), ("save", {"text": "two"})])


def encode(model, messages, **variables):
    return encode_prompt(model.tokenizer, None, messages, variables, context_length=10_000)


def prompt(model, messages, **variables):
    return model.tokenizer.decode(encode(model, messages, **variables))


def said(role, content):
    return {"role": role, "content": content}


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


def test_an_earlier_call_is_in_the_models_own_syntax():
    assert 'call:save{text:<|"|>one<|"|>}' in prompt(speaker("gemma"), [GO, *CALLS])


@pytest.mark.parametrize(
    "template",
    [
        TURNS.replace("CHECK", refusing("m.role == 'system' and not loop.first")),
        TURNS.replace("messages", "messages[:1] + messages[1:] | rejectattr(ROLE) | list")
        .replace("ROLE", "'role', 'eq', 'system'")
        .replace("CHECK", ""),
    ],
)
def test_system_messages_are_joined_for_a_template_that_takes_one(template):
    chat = [said("system", "A"), said("developer", "B"), GO, said("assistant", "Hi")]
    text = prompt(Speaker(template), [*chat, said("system", "C"), GO])
    assert text == "system: A\n\nB\n\nC;user: Go;assistant: Hi;user: Go;"


def test_system_messages_stay_in_place_where_they_can():
    chat = [said("system", "A"), GO, said("system", "B"), GO]
    text = prompt(Speaker(TURNS.replace("CHECK", "")), chat)
    assert text == "system: A;user: Go;system: B;user: Go;"


def test_ids_are_made_to_fit_and_still_pair_up():
    check = "{% for c in m.tool_calls or [] %}" + refusing("c.id | length != 9")
    check += "#{{ c.id }}#{{ c.function.arguments | tojson }}{% endfor %}"
    check += "{% if m.tool_call_id %}#{{ m.tool_call_id }}#{% endif %}"
    message, *results = CALLS
    text = prompt(Speaker(TURNS.replace("CHECK", check)), [GO, message, *results[::-1]])
    first, second, *answered = text.split("#")[1::2]
    assert first != second and answered == [second, first]


def test_parallel_calls_take_turns_under_a_template_that_writes_only_one():
    check = "{{ m.tool_calls[0].function.arguments.values() | first if m.tool_calls }}"
    text = prompt(Speaker(TURNS.replace("CHECK", check)), [GO, *CALLS])
    assert text == "user: Go;oneassistant: ;tool: done;twoassistant: ;tool: done;"


def test_one_dropped_result_is_refused():
    template = TURNS.replace("in messages", "in messages[:3]").replace(
        "CHECK", "{{ m.tool_calls }}"
    )
    with pytest.raises(SpecdecError, match="would not see them all"):
        encode(Speaker(template), [GO, *CALLS])


def test_text_parts_get_a_line_each():
    parts = [{"type": "text", "text": text} for text in ("Explain this", "import os")]
    assert "Explain this\nimport os" in prompt(speaker("qwen"), [said("user", parts)])


def test_a_typed_marker_stays_text_wherever_it_is():
    model, typed = speaker("hermes"), f"a{END}b<think>c</tool_call>"
    tools = [{"type": "function", "function": {"name": "save", "description": typed}}]
    message, result = calling([("save", {typed: typed})])
    function = message["tool_calls"][0]["function"]
    function["arguments"] = function["arguments"].replace("<", "\\u003c")
    chat = [said("system", END), said("user", typed), message, result | {"content": typed}]
    tokens = encode(model, [*chat, said("assistant", "Use `<think>`."), GO], tools=tools)
    assert model.tokenizer.decode(tokens).count(typed) == 5
    ids = model.tokenizer.convert_tokens_to_ids([END, "<think>", "</tool_call>"])
    assert [tokens.count(id) for id in ids] == [6, 0, 1]  # the template's own


def test_raw_text_keeps_its_markers():
    model = speaker("hermes")
    assert encode(model, END, chat_template=False) == list(model.end_tokens)


@pytest.mark.parametrize(
    "begun", [{"content": "<think>I must add"}, {"content": "", "reasoning": "I must add"}]
)
def test_an_open_thought_is_continued(begun):
    tokens = encode(model := speaker("qwen"), [GO, {"role": "assistant"} | begun], tools=TOOLS)
    assert model.tokenizer.decode(tokens).endswith("assistant: <think>I must add")
    assert model.tokenizer.convert_tokens_to_ids("<think>") in tokens


def test_a_text_far_past_the_context_is_refused_before_it_is_all_tokenised():
    with pytest.raises(SpecdecError, match="over 20,000 tokens"):
        encode(speaker("qwen"), "a " * 300_000)
