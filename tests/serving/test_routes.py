import base64
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax
from support.servers import metric, serving
from support.tiny import oracle_logits, random_tokens
from support.vision_cases import write_vision_checkpoint
from tokenizers import Tokenizer, processors

import specdec
from drafters import NgramDrafter, SyntheticDrafter

ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.9, "top_p": 0.8, "seed": 3, "n": 3}, {"presence_penalty": -1.5}],
)
def test_a_chat_is_what_generate_gives_streamed_or_not(server, model, options):
    expected = specdec.generate(model, "héllo", max_tokens=20, **{"n": 1} | options)
    whole = server.chat("héllo", max_completion_tokens=20, stop=None, **options)
    assert [choice.message.content for choice in whole.choices] == [each.text for each in expected]
    assert (whole.object, whole.usage.prompt_tokens) == ("chat.completion", len("u:héllo a:") + 1)
    assert whole.usage.completion_tokens == sum(len(each.tokens) for each in expected)

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat("héllo", max_tokens=20, **streaming, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        each = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in each) == choice.message.content
        assert [c.delta.role for c in each] == ["assistant"] + [None] * (len(each) - 1)
        assert [c.finish_reason for c in each] == [None] * (len(each) - 1) + [choice.finish_reason]


def test_with_no_seed_each_request_draws_anew(server):
    texts = {server.complete("a", temperature=5, **ENDLESS).choices[0].text for _ in range(3)}
    assert len(texts) == 3


def test_a_completion_takes_a_batch_and_no_template(server, model):
    prompts = [model.tokenizer.encode(text) for text in ("abc", "de")]
    expected = [specdec.generate(model, each, max_tokens=12).text for each in prompts]
    for given in (prompts, ["abc", "de"]):
        assert [c.text for c in server.complete(given, n=2).choices] == list(np.repeat(expected, 2))
    assert server.complete("abc", echo=True).choices[0].text == "abc" + expected[0]


def test_stop_strings_and_lengths_end_an_answer(scripted):
    scripted.say("one two three")
    got = [
        scripted.complete("a", **each).choices[0] for each in ({"stop": [" t"]}, {"max_tokens": 5})
    ]
    assert [(c.text, c.finish_reason) for c in got] == [("one", "stop"), ("one t", "length")]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_mlx_lm_does(server, chat_folder, max_tokens):
    prompt = random_tokens(300, vocab_size=257)  # more than one chunk
    expected = log_softmax(oracle_logits(chat_folder, prompt), axis=1)
    server.complete(prompt, max_tokens=1)  # which fills the prefix cache
    for choice in server.complete(
        prompt, echo=True, logprobs=1, max_tokens=max_tokens, n=2
    ).choices:
        first, *scores = choice.logprobs.token_logprobs
        following = [*prompt[1:], expected[-1].argmax()][: 299 + max_tokens]
        assert first is None
        np.testing.assert_allclose(scores, expected[range(len(following)), following], atol=2e-2)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        np.testing.assert_allclose(best, expected.max(axis=1)[: len(best)], atol=2e-2)
    assert not max_tokens or scores[-1] == best[-1]  # as lm-eval tells a greedy token


def test_logprobs_spell_parts_of_characters_and_count_an_end_token(scripted):
    scripted.say("é!")
    got = scripted.complete("ab", echo=True, logprobs=0).choices[0].logprobs
    assert got.tokens == ["a", "b", "bytes:\\xc3", "bytes:\\xa9", "!", "</s>"]
    assert got.text_offset == [0, 1, 2, 2, 3, 4]
    scripted.say("é!")
    content = scripted.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for entry in content[:3] for byte in entry.bytes).decode() == "é!"
    assert {len(entry.top_logprobs) for entry in content} == {3}


def test_echo_finds_each_token_after_a_start_token(chat_folder, tmp_path):
    tokenizer = Tokenizer.from_file(str(chat_folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "</s> $A", special_tokens=[("</s>", 0)]
    )
    tokenizer.save(str(shutil.copytree(chat_folder, tmp_path / "model") / "tokenizer.json"))
    with serving(specdec.load_target(tmp_path / "model")) as server:
        scores = server.complete("ab", echo=True, logprobs=0, max_tokens=1).choices[0].logprobs
    assert (scores.tokens[:3], scores.text_offset) == (["</s>", "a", "b"], [0, 0, 1, 2])


def test_response_format_holds_the_answer_to_its_schema(server):
    schema = {"properties": {"legs": {"enum": [2, 4]}}, "required": ["legs"], "type": "object"}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "animal", "schema": schema}}
    (choice,) = server.chat(response_format=wanted, max_tokens=40, reasoning_effort="none").choices
    assert json.loads(choice.message.content) in ({"legs": 2}, {"legs": 4})


def test_an_image_comes_as_a_data_url(tmp_path):
    target = specdec.load_target(write_vision_checkpoint(tmp_path, "idefics3"), weights="f32")
    Image.effect_noise((32, 32), 60).save(picture := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what"}]
    with serving(target) as server:
        got = server.chat(parts, logprobs=True).choices[0].logprobs.content
    expected = specdec.generate(
        target, "what", images=[picture.getvalue()], max_tokens=12, logprobs=0
    )
    assert [each.logprob for each in got] == pytest.approx([s.logprob for s in expected.logprobs])


def test_each_of_16_clients_gets_the_tokens_that_it_gets_alone(chat_folder, native_path):
    target = specdec.load_target(chat_folder, kernels=native_path)
    asked = [{"seed": i, "temperature": i % 2, "max_tokens": 20 + i} for i in range(16)]
    prompts = ["abab" * (1 + 3 * i) for i in range(16)]
    with (
        serving(target, NgramDrafter(), prefill_chunk=64) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        replies = list(pool.map(lambda p, each: server.chat(p, **each), prompts, asked))
    expected = [specdec.generate(target, p, **each) for p, each in zip(prompts, asked, strict=True)]
    assert [reply.choices[0].message.content for reply in replies] == [e.text for e in expected]


def test_metrics_count_as_vllms_do_and_a_prefix_is_reused(model):
    with serving(model, SyntheticDrafter(1.0)) as server:
        usages = [server.complete([5] * 300, max_tokens=9, **ENDLESS).usage for _ in range(2)]
        counted = {
            name: metric(server.http, f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        }
        last = metric(server.http, "spec_decode_num_accepted_tokens_per_pos_total", position="2")
        assert metric(server.http, "request_success_total", finished_reason="length") == 2
        assert metric(server.http, "request_queue_time_seconds_count") == 2
        assert metric(server.http, "inter_token_latency_seconds_count") == 4
    assert (counted, last) == ({"drafts": 4, "draft_tokens": 12, "accepted_tokens": 12}, 4)
    first, second = (usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert first == 0 and second >= 256
