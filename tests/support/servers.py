"""A real server on a free port of this machine, in a thread of the test's own process."""

import json
import time
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from types import SimpleNamespace

import httpx
import mlx.core as mx
import openai
from prometheus_client.parser import text_string_to_metric_families
from support.tiny import write_checkpoint, write_tokenizer

import specdec
from specdec.serving.server import Address, Server

MARKERS = ["<think>", "</think>"]
TEMPLATE = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    "{{ call.function|tojson }}\n</tool_call>{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}a:{{ reasoning_effort }}"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def write_chat_model(folder):
    """A token a byte, with markers for reasoning."""
    write_tokenizer(write_checkpoint(folder, vocab_size=259), None, TEMPLATE)
    data = json.loads((folder / "tokenizer.json").read_text())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    data["added_tokens"] = [{"id": 257 + i, "content": m, **flags} for i, m in enumerate(MARKERS)]
    (folder / "tokenizer.json").write_text(json.dumps(data))
    return folder


class Script:
    """A logits processor that makes the model say `text`, as far as any grammar lets it."""

    def __init__(self, target):
        self._tokenizer = target.tokenizer
        self.say("")

    def say(self, text, pause=0.0):
        self._tokens, self._start, self._pause = [*self._tokenizer.encode(text), 0], None, pause

    def __call__(self, tokens, logits):
        time.sleep(self._pause)
        self._start = self._start or len(tokens)
        wanted = self._tokens[min(max(0, len(tokens) - self._start), len(self._tokens) - 1)]
        return logits + 100 * (mx.arange(logits.shape[1]) == wanted)


@contextmanager
def serving(
    target, drafter=None, *, key=None, queue=64, grace=10, processors=(), observers=(), **options
):
    address, made = Address("127.0.0.1", 0, key, False), Future()
    options = {"batch_size": 16, "prefix_cache": specdec.PrefixCache(target)} | options

    def run():
        try:
            engine = specdec.Engine(target, drafter, specdec.FixedGate(3), **options)
            defaults = specdec.Request([], 12, logits_processors=processors)
            made.set_result(server := Server(engine, address, defaults, queue, grace, observers))
        except Exception as error:
            made.set_exception(error)
        else:
            server.run()

    (thread := Thread(target=run)).start()
    server = made.result()
    with httpx.Client(base_url=address.url, trust_env=False, timeout=60) as http:
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"{address.url}/v1", api_key=key or "none", max_retries=0, http_client=direct
        )
        try:
            yield SimpleNamespace(
                http=http,
                chat=lambda text="hi", **given: client.chat.completions.create(
                    **{"model": target.name, "messages": [{"role": "user", "content": text}]}
                    | given
                ),
                complete=lambda prompt, **given: client.completions.create(
                    model=target.name, prompt=prompt, **given
                ),
                client=client,
                stop=server.stop,
                thread=thread,
                listener=address.socket,
                place=address.socket.getsockname(),
            )
        finally:
            client.close()
            server.stop()
            server.stop()
            thread.join()


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == f"vllm:{name}")
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
