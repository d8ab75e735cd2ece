"""Prompts against transformers' own `apply_chat_template`."""

import json
from datetime import datetime

import pytest
from support.tiny import write_checkpoint, write_tokenizer
from transformers import AutoTokenizer

import specdec
from specdec import SpecdecError
from specdec.target import prompt_encoder

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "{{ m.tool_call_id }}</>{% endfor %}{% if add_generation_prompt %}<assistant>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
ASK = {"role": "user", "content": "Six times seven?"}
TOOLS = [{"type": "function", "function": {"name": "times", "parameters": {}}}]


def with_call(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "times", "arguments": arguments}}
    result = {"role": "tool", "content": "42", "tool_call_id": "c1"}
    return [ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("chat"), vocab_size=257)
    write_tokenizer(folder, None, TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return specdec.load_target(folder, threads=1)


@pytest.fixture
def use(model, monkeypatch):
    return lambda template: monkeypatch.setattr(
        model.tokenizer._tokenizer, "chat_template", template
    )


def oracle(folder, messages, **options):
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"tools": TOOLS}])
def test_variables_and_calls_reach_the_template_by_every_way_in(model, folder, variables):
    chat = with_call({"a": 6})
    options = {"max_tokens": 1, "template_kwargs": variables}
    results = [
        specdec.generate(model, chat, **options),
        specdec.generate(model, {"messages": chat, **variables}, max_tokens=1),
        *specdec.generate_batch(model, [chat], **options),
        *(chunk.result for chunk in specdec.stream(model, chat, **options)),
        *specdec.Engine(model).generate([specdec.Request(chat, **options)]),
    ]
    assert [r.prompt_tokens for r in results] == [oracle(folder, chat, **variables)] * 5


def test_a_last_assistant_message_is_continued(model, folder):
    begun = [ASK, {"role": "assistant", "content": "It is "}]
    assert model.encode(begun) == oracle(folder, begun, continue_final_message=True)
    assert model.encode([ASK, {"role": "assistant", "content": ""}]) == oracle(folder, [ASK])


def test_arguments_are_given_as_the_template_expects_them(model, folder, use):
    chat = with_call('{"a":6}')
    assert model.encode(chat) == oracle(folder, with_call({"a": 6}))
    assert chat == with_call('{"a":6}')
    use(verbatim := TEMPLATE.replace("c.function | tojson", "'(' + c.function.arguments"))
    assert model.encode(chat) == oracle(folder, chat, chat_template=verbatim)


def test_a_template_that_reads_only_parts_is_given_them(model, folder, use):
    use(template := "User:{% for part in messages[0].content %}{{ part.text }}{% endfor %}")
    parts = [ASK | {"content": [{"type": "text", "text": ASK["content"]}]}]
    expected = oracle(folder, parts, chat_template=template)
    assert model.encode([ASK]) == model.encode(parts) == expected


def test_the_date_can_be_set_and_is_otherwise_today(model, folder, use):
    format = "%-d %B %Y, 100%%d %H:%M"
    use(f"\n{{{{ strftime_now('{format}') }}}}!")
    text = model.tokenizer.decode(model.encode("Hi", {"now": "2031-03-04 05:06"}))
    assert text == f"\n{datetime(2031, 3, 4, 5, 6).strftime(format)}!"
    use(yearly := "{{ strftime_now('%Y') }}")
    assert model.encode("Hi") == oracle(folder, [ASK], chat_template=yearly)


@pytest.mark.parametrize(
    ("prompt", "variables", "cause"),
    [
        ("Hi", {"tools": TOOLS}, "writes tools"),
        (with_call({}), {}, "writes tool_calls"),
        ([{"role": "system", "content": "Be brief."}, ASK], {}, "writes 'system' messages"),
        (with_call({})[:2], {}, "Add the tool's result"),
        ("Hi", {"enable_thinking": False}, "Try 'thinking'"),
        ("Hi", {"tokenize": True}, "no variable"),
        ("Hi", {"now": "soon"}, "no date"),
        ("Hi", "thinking", "must be a dict"),
        ([1, 2], {"thinking": False}, "no template"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "text or images"),
    ],
)
def test_what_the_model_would_not_see_is_refused(model, use, prompt, variables, cause):
    use("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}{{ thinking }}")
    with pytest.raises(SpecdecError, match=cause):
        model.encode(prompt, variables)


def test_a_switch_that_the_model_lacks_is_named(model, caplog):
    assert model.encode("Hi", {"reasoning_effort": "low"}) == model.encode("Hi")
    assert "'reasoning_effort'" in caplog.text


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_found(folder, tmp_path, file):
    write_tokenizer(write_checkpoint(tmp_path), None, chat_template=None)
    (tmp_path / file).write_text(json.dumps({"chat_template": TEMPLATE}))
    assert prompt_encoder(tmp_path)([ASK]) == oracle(folder, [ASK])
    (tmp_path / file).write_text("{")
    with pytest.raises(SpecdecError, match=f"{file} is damaged"):
        prompt_encoder(tmp_path)
