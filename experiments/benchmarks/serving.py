"""Starts `specdec serve` with the given options, holds it against `generate`, and times a
stream's gaps beside heavy requests."""

import argparse
import base64
import io
import json
import random
import re
import socket
import subprocess
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from time import perf_counter
from typing import Any

import httpx
import numpy as np
from PIL import Image

import specdec
from specdec import read_prompts
from specdec.analysis.statistics import infer_ratio
from specdec.cli import build
from specdec.options.config import compose_config

CLIENTS = 16


@contextmanager
def serving(options: list[str]) -> Iterator[tuple[httpx.Client, int]]:
    """A client of the server, and its process id."""
    command = [sys.executable, "-m", "specdec", "serve", "port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
                yield client, process.pid
        finally:
            process.terminate()


def chat(text: str, max_tokens: int, **more: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens} | more


def as_http(body: dict[str, Any]) -> bytes:
    route = "chat/completions" if "messages" in body else "completions"
    data = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST /v1/{route} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    return f"{head}Content-Type: application/json\r\n\r\n".encode() + data


def send(url: httpx.URL, request: bytes) -> socket.socket:
    """By a bare socket, since a client library would take a share of the server's cores."""
    connection = socket.create_connection((url.host, url.port or 80))
    connection.sendall(request)
    return connection


def packets(connection: socket.socket) -> Iterator[tuple[float, bytes]]:
    while data := connection.recv(1 << 20):
        yield perf_counter(), data


def streamed(client: httpx.Client, text: str, max_tokens: int) -> tuple[str, int, float]:
    """The answer, and its tokens and seconds after the first token, as the client sees them."""
    body = chat(text, max_tokens, stream=True, stream_options={"include_usage": True})
    with send(client.base_url, as_http(body)) as connection:
        received = list(packets(connection))
    events = re.findall(rb"^data: (\{.*)$", b"".join(data for _, data in received), re.MULTILINE)
    *chunks, last = map(json.loads, events)
    answer = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    times = [time for time, data in received if b"data: " in data]
    return answer, last["usage"]["completion_tokens"] - 1, times[-1] - times[0]


def heavy_requests(context: int, sees_images: bool) -> Iterator[tuple[str, Any]]:
    """Each is near one of the server's limits."""
    fields = {f"p{i}": {"type": "string", "maxLength": 50 + i} for i in range(1200)}
    schema = {"type": "json_schema", "json_schema": {"schema": {"properties": fields}}}
    tokens = [100 + i % 999 for i in range(context - 8)]
    scored = {"logprobs": 20, "echo": True, "max_tokens": 1}
    yield "A prompt that fills the context", {"prompt": tokens, "max_tokens": 1}
    yield "128 such prompts", {"prompt": [tokens[:15_000]] * 128, "max_tokens": 1}
    yield "128 samples", chat("Tell a story.", 16, n=128, temperature=1.0)
    yield "128 samples under a large schema", chat("Hi", 4, n=128, response_format=schema)
    yield "The largest reply", {"prompt": tokens[:184], "n": 128, **scored}
    yield "A body of 2 million floats", {"prompt": [1.0] * 1_990_000}
    yield "16 MB of text", {"prompt": "a b " * 4_000_000}
    yield "The longest text that is tokenised", chat("<|im_end|>a" * (5 * context), 1)
    yield "4,096 messages", {"messages": [{"role": "user", "content": "a"}] * 4096, "max_tokens": 1}
    if sees_images:
        Image.new("1", (7000, 7000), 1).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}] * 2
        yield (
            "98 million pixels",
            {"messages": [{"role": "user", "content": parts}], "max_tokens": 1},
        )


def longest_gaps(client: httpx.Client, pid: int, seconds: float, sees_images: bool) -> None:
    """Reads a stream, alone and then beside each heavy request, which gets so many `seconds`."""
    url, context = client.base_url, client.get("/models").json()["data"][0]["max_model_len"]
    story = chat("Tell a story.", context, stream=True, ignore_eos=True)

    def ask(request: bytes) -> str:
        status = "unfinished"
        with send(url, request) as connection, suppress(TimeoutError):
            connection.settimeout(seconds)
            status = next(reply := packets(connection))[1].split()[1].decode()
            deque(reply, maxlen=0)
        return status

    for name, body in heavy_requests(context, sees_images):
        request = as_http(body)  # now, since that would hold up this process's reading
        with send(url, as_http(story)) as stream, ThreadPoolExecutor(1) as pool:
            times = (time for time, data in packets(stream) if b"data: " in data)
            alone = list(islice(times, 32))
            asked, beside = pool.submit(ask, request), [alone[-1]]
            for time in times:
                beside.append(time)
                if asked.done():
                    break
        usual, longest = np.median(np.diff(alone)), np.diff(beside).max()
        verdict = "within" if longest <= max(10 * usual, 1) else "PAST"
        print(
            f"{name} ({asked.result()}): longest gap {longest:.2f} s, usual {usual:.3f} s, "
            f"{verdict} the bound; {megabytes(pid):.0f} MB",
            flush=True,
        )


def megabytes(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1000


def against_generate(client: httpx.Client, options: list[str], max_tokens: int) -> None:
    config = compose_config(options)
    target, drafter = build.build_target(config), build.choose_drafter(config)[1]
    texts, totals, alone = [c.turns[0] for c in read_prompts(None)[:CLIENTS]], [], []
    specdec.generate(target, "Hi", drafter=drafter, max_tokens=8)
    streamed(client, "Hi", 8)
    for text in texts:
        _, tokens, seconds = streamed(client, text, max_tokens)
        result = specdec.generate(target, text, drafter=drafter, max_tokens=max_tokens)
        alone.append(result)
        totals.append([tokens, seconds, len(result.tokens) - 1, result.decode_seconds])
    served, direct = (amount / time for amount, time in np.sum(totals, axis=0).reshape(2, 2))
    interval = infer_ratio(np.transpose(totals))
    rates = f"{served:.1f} tokens a second to {direct:.1f}"
    print(f"One client: {rates}, {served / direct:.3f}; {interval}")
    with ThreadPoolExecutor(CLIENTS) as pool:
        together = pool.map(lambda text: streamed(client, text, max_tokens)[0], texts)
        same = sum(answer == result.text for answer, result in zip(together, alone, strict=True))
    print(f"{CLIENTS} clients at once: {same} got the text that they get alone")


def soak(client: httpx.Client, pid: int, count: int) -> None:
    """A fifth of the requests are malformed, and a fifth are dropped."""

    def ask(number: int) -> object:
        rng = random.Random(number)
        text = "".join(rng.choices("abc de", k=rng.randint(1, 300))) + "?"
        more = {"stream": rng.random() < 0.5, "n": rng.randint(1, 2), "temperature": rng.random()}
        data = json.dumps(chat(text, rng.randint(0, 24), logprobs=rng.random() < 0.2, **more))
        if number % 5 == 0:
            drop(client.base_url, data, rng.choice([len(data), len(data) // 2]), rng.random() < 0.5)
            return "dropped"
        if number % 5 == 1:
            place = rng.randrange(len(data))
            data = data[:place] + rng.choice(['"', "}", "-", "null"]) + data[place + 3 :]
        headers = {"content-type": "application/json"}
        reply = client.post("/chat/completions", content=data, headers=headers)
        return 500 if "server_error" in reply.text else reply.status_code

    with ThreadPoolExecutor(CLIENTS) as pool:
        for part in np.array_split(np.arange(count), 10):
            outcomes = Counter(pool.map(ask, part.tolist()))
            print(f"After {part[-1] + 1}: {megabytes(pid):.0f} MB, {dict(outcomes)}", flush=True)


def drop(url: httpx.URL, data: str, sent: int, waits: bool) -> None:
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    )
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n{data[:sent]}".encode())
        if waits and sent == len(data):
            connection.recv(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="*", help="such as target=smollm2-360m drafter=mtp")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--soak", type=int, help="instead, send so many requests and watch memory")
    parser.add_argument("--seconds", type=float, default=20, help="for each heavy request")
    parser.add_argument("--images", action="store_true", help="the target takes them")
    parser.add_argument("--only", choices=["speed", "gaps"])
    args = parser.parse_args()
    with serving(args.options) as (client, pid):
        if args.soak:
            soak(client, pid, args.soak)
            return
        if args.only != "gaps":
            against_generate(client, args.options, args.max_tokens)
        if args.only != "speed":
            longest_gaps(client, pid, args.seconds, args.images)


if __name__ == "__main__":
    main()
