"""What each feature costs beside plain greedy decoding: in Python, by server and by command."""

import io
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import fields
from functools import partial
from itertools import count, cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import httpx
import numpy as np

import specdec
from experiments.benchmarks.common import load, make_parser
from experiments.benchmarks.serving import as_http, chat, packets, send, serving
from specdec.cli.hints import option_word
from specdec.cli.main import main as command
from specdec.report.tables import format_table

PLAIN, COLD = "Plain greedy", "No prefix reuse"
QUESTION = "Write a long story about a lighthouse keeper."
SAMPLING = [field.name for field in fields(specdec.Sampling)]
Options = dict[str, Any]  # those of `specdec.generate_batch`, and `reuses`


class Timing(NamedTuple):
    rate: float  # tokens a second after each answer's first
    wait: float  # the rest of the call's seconds


Timer = Callable[[list[str], Options], Timing]


def features(large: bool) -> dict[str, Options]:
    """A large input also has each feature's larger setting."""
    hot, many = {"temperature": 1.0}, 16 if large else 4
    stop = [f"<end {i}>" * (24 if large else 1) for i in range(16 if large else 1)]
    return {
        PLAIN: {},
        "Sampling": hot,
        "Top-k": hot | {"top_k": 1000 if large else 40},
        "Top-p": hot | {"top_p": 0.99 if large else 0.9},
        "Min-p": hot | {"min_p": 0.001 if large else 0.05},
        "Repetition penalty": {"repetition_penalty": 1.1},
        "Count penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5},
        "Logprobs": {"logprobs": 20 if large else 1},
        "Stop strings": {"stop": stop},
        "JSON schema": {"json_schema": schema(200 if large else 3)},
        "Regex": {"regex": r"([A-Z][a-z]+( [a-z]+){3,12}\. ){40}" if large else "[a-zA-Z ,.]{900}"},
        "Logits processor": {"logits_processors": [lambda _, logits: logits]},
        "Samples": hot | {"n": many},
        "Batch": {"batch_size": many},
        COLD: {"reuses": False},
    }


def schema(size: int) -> dict[str, Any]:
    kinds = cycle([{"type": "string"}, {"type": "integer"}, {"type": "boolean"}])
    names = ["story", "year", "is_true", *(f"field_{i}" for i in range(3, size))]
    item = {"type": "object", "properties": dict(zip(names, kinds, strict=False))}
    return {"type": "array", "minItems": 8, "items": item | {"required": names}}


def long_text(target: specdec.Target, tokens: int) -> str:
    text, questions = "", cycle(conversation.turns[0] for conversation in specdec.read_prompts())
    while len(target.encode(text + "?")) < tokens:
        text += next(questions) + "\n"
    return text


def in_python(target: specdec.Target) -> Timer:
    prefixes = specdec.PrefixCache(target)

    def time(prompts: list[str], options: Options) -> Timing:
        given: Options = {"n": 1} | options
        given["prefix_cache"] = prefixes if given.pop("reuses", True) else None
        given["batch_size"] = given["n"] * len(prompts)
        start = perf_counter()
        results = [r for rs in specdec.generate_batch(target, prompts, **given) for r in rs]
        seconds, decoding = perf_counter() - start, sum(r.decode_seconds for r in results)
        return Timing(sum(len(r.tokens) - 1 for r in results) / decoding, seconds - decoding)

    return time


def by_server(client: httpx.Client) -> Timer:
    scopes = count()

    def receive(body: Options) -> list[tuple[float, bytes]]:
        with send(client.base_url, as_http(body)) as connection:
            return list(packets(connection))

    def time(prompts: list[str], options: Options) -> Timing:
        body = {k: v for k, v in options.items() if k in (*SAMPLING, "max_tokens", "stop", "n")}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "seed": 0}
        if "logprobs" in options:
            body |= {"logprobs": True, "top_logprobs": options["logprobs"]}
        if "json_schema" in options:
            wanted = {"schema": options["json_schema"]}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        if "reuses" in options:
            body["cache_salt"] = str(next(scopes))
        start = perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(receive, [chat(text, **body) for text in prompts]))
        times = [at for reply in replies for at, data in reply if b"data: " in data]
        text = b"".join(data for reply in replies for _, data in reply)
        tokens = sum(map(int, re.findall(rb'"completion_tokens": (\d+)', text)))
        assert tokens, text[-300:]
        firsts = len(prompts) * options.get("n", 1)
        return Timing((tokens - firsts) / (max(times) - min(times)), min(times) - start)

    return time


def by_command(words: list[str], folder: Path) -> Timer:
    """It runs in this process and keeps its target, so its wait is without the start-up."""

    def time(prompts: list[str], options: Options) -> Timing:
        given = [f"prompt={prompts[0]}", f"output_dir={folder / 'answer'}"]
        for name, value in options.items():
            if name == "json_schema":
                (file := folder / "schema.json").write_text(json.dumps(value))
                given.append(f"grammar.json_schema={file}")
            elif name == "regex":
                given.append(f"grammar.regex={value}")
            else:
                given.append(option_word(f"sampling.{name}" if name in SAMPLING else name, value))
        start = perf_counter()
        with redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
            status = command(["generate", *words, *given])
        seconds = perf_counter() - start
        assert not status, said.getvalue()
        record = json.loads((folder / "answer/generation.json").read_bytes())
        decoding = sum(r["draft_ms"] + r["verify_ms"] + r["other_ms"] for r in record["rounds"])
        return Timing(1000 * (len(record["tokens"]) - 1) / decoding, seconds - decoding / 1000)

    return time


LACKS = {
    "Python": set(),
    "server": {"regex", "logits_processors"},
    "command": {"logprobs", "logits_processors", "n", "batch_size", "reuses"},
}


def measure(
    timer: Timer, text: str, cases: dict[str, Options], repeats: int
) -> Iterator[list[str]]:
    """The cases take turns. Each is held against plain decoding just before it and just after."""

    def run(options: Options) -> Timing:
        size = options.get("batch_size", 1)
        return timer([f"{text}{QUESTION}{' ' * i}" for i in range(size)], options)

    run(cases[PLAIN] | {"max_tokens": 8})
    found: dict[str, list[Timing]] = {name: [] for name in cases}
    found[PLAIN].append(run(cases[PLAIN]))
    for name in [name for name in cases if name != PLAIN] * repeats:
        timing = run(cases[name])
        found[PLAIN].append(run(cases[PLAIN]))
        plain_rate = np.mean([plain.rate for plain in found[PLAIN][-2:]])
        found[name].append(Timing(timing.rate / plain_rate, timing.wait))
    for name, timings in found.items():
        rate, wait = np.median(timings, axis=0)
        yield [
            name,
            f"{rate:.0f} tokens/s" if name == PLAIN else f"{rate:.2f}",
            f"{1000 * wait:.0f}",
        ]


def main() -> None:
    parser = make_parser(__doc__, "135M", "q8")
    parser.add_argument("--through", nargs="+", choices=LACKS, default=list(LACKS))
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument("--only", default="", help="a pattern for the features' names")
    parser.add_argument("--prompt-tokens", type=int, default=1000, help="of a large input")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    target = load(args)
    chosen = {"path": args.model} | {k: vars(args)[k] for k in ("weights", "kernels", "threads")}
    words = ["drafter=none", *(option_word(f"target.{k}", v) for k, v in chosen.items())]
    with ExitStack() as stack:
        timers: dict[str, Callable[[], Timer]] = {
            "Python": partial(in_python, target),
            "server": lambda: by_server(stack.enter_context(serving(words))[0]),
            "command": lambda: by_command(words, Path(stack.enter_context(TemporaryDirectory()))),
        }
        for way in args.through:
            timer = timers[way]()
            for size in args.sizes:
                cases = {
                    name: options | {"max_tokens": args.max_tokens}
                    for name, options in features(size == "large").items()
                    if LACKS[way].isdisjoint(options) and re.search(f"{PLAIN}|{args.only}", name)
                }
                text = long_text(target, args.prompt_tokens) if size == "large" else ""
                header = [f"{way}, {size}", "speed over plain", "wait, ms"]
                rows = measure(timer, text, cases, args.repeats)
                print(f"{format_table([header, *rows])}\n", flush=True)


if __name__ == "__main__":
    main()
