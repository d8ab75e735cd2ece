"""Starts `specdec serve` with the given options, and holds it against `generate`."""

import argparse
import json
import random
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import httpx
import numpy as np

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


def streamed(client: httpx.Client, text: str, max_tokens: int) -> tuple[str, int, float]:
    """The answer, and its tokens and seconds after the first token, as the client sees them."""
    body = chat(text, max_tokens, stream=True, stream_options={"include_usage": True})
    with client.stream("POST", "/chat/completions", json=body) as reply:
        lines = [(perf_counter(), line[6:]) for line in reply.iter_lines() if line]
    *chunks, last = (json.loads(line) for _, line in lines[:-1])
    answer = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    return answer, last["usage"]["completion_tokens"] - 1, lines[-1][0] - lines[0][0]


def against_generate(client: httpx.Client, options: list[str], max_tokens: int) -> None:
    config = compose_config(options)
    target, drafter = build.build_target(config), build.build_drafter(config.drafter)
    texts, totals, alone = [c.turns[0] for c in read_prompts(None)[:CLIENTS]], [], []
    specdec.generate(target, "Hi", drafter=drafter, max_tokens=8)
    streamed(client, "Hi", 8)
    for text in texts:
        _, tokens, seconds = streamed(client, text, max_tokens)
        alone.append(
            result := specdec.generate(target, text, drafter=drafter, max_tokens=max_tokens)
        )
        totals.append([tokens, seconds, len(result.tokens) - 1, result.decode_seconds])
    served, direct = (amount / time for amount, time in np.sum(totals, axis=0).reshape(2, 2))
    found = infer_ratio(np.transpose(totals))
    print(
        f"One client: {served:.1f} tokens a second to {direct:.1f}, {served / direct:.3f}; {found}"
    )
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
            kilobytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]))
            print(f"After {part[-1] + 1}: {kilobytes / 1000:.0f} MB, {dict(outcomes)}", flush=True)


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
    args = parser.parse_args()
    with serving(args.options) as (client, pid):
        if args.soak:
            soak(client, pid, args.soak)
        else:
            against_generate(client, args.options, args.max_tokens)


if __name__ == "__main__":
    main()
