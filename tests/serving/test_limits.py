import base64
import copy
import io
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import openai
import pytest
from PIL import Image
from pydantic import ValidationError
from support.servers import Script, metric, serving, wait_for

import specdec
from specdec.serving.bodies import ChatBody, CompletionBody
from specdec.serving.guard import MAX_BODY_BYTES
from specdec.serving.server import Address

CHAT, JSON = "/v1/chat/completions", {"content-type": "application/json"}
HI = {"messages": [{"role": "user", "content": "hi"}]}
LONG = {"prompt": "a", "max_tokens": 900, "ignore_eos": True}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def scan():
    Image.new("1", (6000, 6000)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


REFUSED = {
    "frequency_penalty must be": {"frequency_penalty": 2.5},
    "top_a is not supported": {"top_a": 0.5},
    "logit_bias: only": {"logit_bias": {"1": 5}},
    "not in tools": {"tool_choice": "required"},
    "the limit is 500,000": {"n": 128, "max_tokens": 900, "logprobs": True, "top_logprobs": 20},
    "64 names": {"chat_template_kwargs": {f"k{i}": 1 for i in range(65)}},
    "pixels in all": {"messages": [{"role": "user", "content": [scan()] * 3}]},
    "use n:": {"n": 129},
    "use max_tokens:": {"max_tokens": -1},
    "temperature must be": {"temperature": -1},
    "use stop": {"stop": ["x"] * 17},
    "needs logprobs": {"top_logprobs": 2},
    "maximum context length is 1024 tokens": {
        "messages": [{"role": "user", "content": "x" * 2000}]
    },
    "under 64 kB": with_schema({"description": "x" * 70_000}),
    "Cannot use the JSON schema": with_schema({"type": "animal"}),
    "messages.0.role": {"messages": [{"role": "king", "content": "hi"}]},
    "images is no variable": {"chat_template_kwargs": {"images": ["cat.png"]}},
    "only be false": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    "must be a data: URL": with_part({"type": "image_url", "image_url": {"url": "cat.png"}}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_input_gets_400_and_its_cause(server, cause):
    reply = server.http.post(CHAT, json=HI | REFUSED[cause] | {"stream": True})
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_request_names_no_other_model_and_no_file(server, llama, tmp_path):
    with pytest.raises(openai.NotFoundError, match="only the model"):
        server.chat(model=str(llama))
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    assert server.http.post(CHAT, json=HI | with_schema({"$ref": file.as_uri()})).status_code == 400


def test_keys_that_the_library_reads_as_files_never_reach_it(server):
    part = {"type": "text", "text": "hi", "path": "cat.png"}
    message = {"role": "user", "content": [part], "pictures": ["cat.png"]}
    assert server.chat(messages=[message]).choices[0] == server.chat("hi").choices[0]


def test_a_full_context_has_openais_code(server):
    with pytest.raises(openai.BadRequestError) as error:
        server.chat("x" * 2000)
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionBody, {"prompt": [1.0] * 999}),
        (CompletionBody, {"prompt": [[1.0] * 99] * 99, "stop": [1] * 999}),
        (CompletionBody, {f"k{i}": 1 for i in range(999)}),
        (ChatBody, {"messages": [{"content": [1] * 99, "tool_calls": [1] * 99}] * 99}),
        (ChatBody, {"tools": [1] * 200, "modalities": [1] * 999}),
    ],
)
def test_a_bad_body_builds_few_errors(kind, body):
    with pytest.raises(ValidationError) as error:
        kind.model_validate(body)
    assert error.value.error_count() < 40


def test_a_page_in_a_browser_cannot_use_it(server):
    post, origin = server.http.post, {"origin": "http://page.test"}
    assert post(CHAT, json=HI, headers={"host": "page.test:8000"}).status_code == 400
    assert (
        post(CHAT, content=json.dumps(HI), headers={"content-type": "text/plain"}).status_code
        == 415
    )
    replies = post(CHAT, json=HI, headers=origin), server.http.options(CHAT, headers=origin)
    assert [reply.status_code for reply in replies] == [200, 405]
    assert not [name for reply in replies for name in reply.headers if "access-control" in name]
    for host in ("localhost", "LOCALHOST:1", "[::1]:8000"):
        assert server.http.get("/health", headers={"host": host}).status_code == 200


def test_a_key_guards_all_but_health(model):
    with serving(model, key="sesame") as server:
        paths = ("/health", "/metrics", "/v1/models")
        assert [server.http.get(path).status_code for path in paths] == [200, 401, 401]
        wrong = server.http.post(CHAT, json=HI, headers={"authorization": "Bearer x"})
        assert (wrong.status_code, server.chat().object) == (401, "chat.completion")
        assert server.chat(extra_headers={"host": "host.docker.internal:8000"}).choices


def test_an_open_address_needs_a_key_and_a_taken_port_is_named(server):
    with pytest.raises(specdec.SpecdecError, match="Other machines could reach"):
        Address("0.0.0.0", 0, None, False)
    with pytest.raises(specdec.SpecdecError, match="Choose another host or port"):
        Address(*server.place, None, False)


def send(server, body, length=None):
    """Leaves the connection open, and the reply unread."""
    data, connection = json.dumps(body).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(server.place)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def test_a_large_body_is_refused_before_it_is_read(server):
    with send(server, {}, length=MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    parts = (b" " * (1 << 20) for _ in range(17))
    assert server.http.post(CHAT, content=parts, headers=JSON).status_code == 413
    assert server.http.post(CHAT, content=b"[]," * 1_000_001, headers=JSON).status_code == 413


def test_many_samples_leave_room_for_others_and_are_still_the_same(model):
    options = {"max_tokens": 5, "n": 5, "temperature": 1, "seed": 1}
    expected = specdec.generate(model, model.tokenizer.encode("a"), **options)
    with serving(model, batch_size=4) as server:
        assert [c.text for c in server.complete("a", **options).choices] == [
            e.text for e in expected
        ]
        with send(server, LONG | {"n": 128}):
            wait_for(lambda: metric(server.http, "num_requests_running") == 2)
            server.chat(max_tokens=1)
            assert metric(server.http, "num_requests_waiting") > 100


def test_a_client_that_stalls_is_dropped(model, monkeypatch):
    monkeypatch.setattr("specdec.serving.guard.CLIENT_SECONDS", 0.2)
    large = {"prompt": [5] * 200, "max_tokens": 1, "echo": True, "logprobs": 20, "n": 3}
    with serving(model, batch_size=1, queue=0) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with socket.create_connection(server.place, timeout=60) as silent:
            assert silent.recv(1) == b""
        with send(server, large | {"stream": True}):
            wait_for(lambda: metric(server.http, "request_success_total") == 3)
            wait_for(lambda: server.http.post(CHAT, json=HI).status_code == 200)


@pytest.mark.parametrize("waits_for", ["its prompt", "a place"])
def test_a_stream_that_waits_is_kept_alive(model, monkeypatch, waits_for):
    monkeypatch.setattr("specdec.serving.app.KEEP_ALIVE_SECONDS", 0.01)
    is_heard, encode = Event(), model.encode

    def slow_encode(prompt, variables=None):
        if waits_for == "its prompt" and isinstance(prompt[0], dict):
            is_heard.wait(60)
        return encode(prompt, variables)

    monkeypatch.setattr(model, "encode", slow_encode)
    (script := Script(model)).say("x" * 900, pause=0.05)
    with serving(model, batch_size=1, processors=[script]) as server:
        first = send(server, LONG)
        wait_for(lambda: metric(server.http, "num_requests_running"))
        with server.http.stream("POST", CHAT, json=HI | {"stream": True, "max_tokens": 1}) as reply:
            assert next(lines := reply.iter_lines()) == ": keep-alive"
            is_heard.set()
            first.close()
            assert '"finish_reason": "length"' in "".join(lines)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_clients_that_leave_free_it(model, stream):
    (script := Script(model)).say("x" * 900, pause=0.05)
    with serving(model, batch_size=1, queue=1, processors=[script]) as server:
        with send(server, LONG | {"stream": stream}), send(server, LONG | {"stream": stream}):
            wait_for(lambda: metric(server.http, "num_requests_waiting") == 1)
            assert server.http.post(CHAT, json=HI).status_code == 429
        ended = "request_success_total"
        wait_for(lambda: metric(server.http, ended, finished_reason="abort") == 2)
        wait_for(lambda: server.http.post(CHAT, json=HI | {"max_tokens": 1}).status_code == 200)


@pytest.mark.parametrize(("grace", "status"), [(60, 200), (0, 503)])
def test_stopping_finishes_or_cancels_what_is_in_flight(model, grace, status):
    (script := Script(model)).say("x" * 900, pause=0.02)
    body = LONG | {"max_tokens": 40 if grace else 900}
    with serving(model, grace=grace, processors=[script]) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, "/v1/completions", json=body)
        wait_for(lambda: metric(server.http, "num_requests_running") or reply.done())
        server.stop()
        assert reply.result().status_code == status
        server.thread.join()


def test_no_malformed_body_gives_a_5xx(server):
    rng = random.Random(0)
    odd = [None, True, -1, 0, 2**70, 1e308, 0.5, "", "x", "\ud800", [], [[]], [None], {}, {"a": {}}]
    odd += [[2**40], [[1], "a"], "data:", "data:;base64,A"]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:,x"}}
    common = {"max_tokens": 2, "n": 1, "seed": 1, "stop": ["x"], "top_k": 2, "top_p": 1, "min_p": 0}
    common |= {"temperature": 1, "stream": False, "stream_options": {"include_usage": True}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    bodies = [
        ("/v1/completions", common | {"prompt": [[1, 2]], "echo": True, "logprobs": 1}),
        (CHAT, common | {"messages": HI["messages"] + turns, "tools": tools}),
        (CHAT, HI | with_schema({"enum": [1]}) | {"chat_template_kwargs": {"now": "2026-01-01"}}),
        (CHAT, with_part(image)),
    ]
    statuses = set()
    for _ in range(400):
        path, body = copy.deepcopy(rng.choice(bodies))
        node = body
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice(odd)
        reply = server.http.post(path, content=json.dumps(body), headers=JSON)
        assert reply.status_code < 500 and "server_error" not in reply.text, body
        statuses.add(reply.status_code)
    for data in (b"", b"\xff", b"[" * 9999, b"null", b'{"prompt": NaN}'):
        statuses.add(server.http.post(CHAT, content=data, headers=JSON).status_code)
    assert statuses == {200, 400}
