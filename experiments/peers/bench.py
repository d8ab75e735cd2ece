"""specdec beside llama.cpp, mlx-lm and transformers, on the target of `experiment=headline`.

Each part is kept in --output as it ends, and is not measured again. Run nothing else meanwhile.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from hydra import compose, initialize_config_module

import specdec
from experiments.benchmarks.bandwidth import MemoryReader
from experiments.benchmarks.common import distance, interleaved, smollm2
from experiments.drafters.prompts import tuning_prompts
from experiments.peers import llama_peer
from experiments.peers.results import peer_tables
from specdec.cli import build
from specdec.cli.config import read_config
from specdec.costs import cost_key
from specdec.costs.probes import VerifyProbe
from specdec.engine import Engine, Request
from specdec.files import write_json
from specdec.runs.manifest import prompt_hash

SMALL = smollm2("135M")
CONTEXT, LONG_CONTEXT, PREFILL = 128, 4000, 512
SETTLE_SECONDS = 0.05  # for the last system's threads to stop spinning
KEYED_OPTIONS = ("drafter", "gate", "max_tokens")
Timed = Callable[[], Any]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        overrides = [
            "data=spec-bench",
            f"data.limit={args.prompts}",
            f"target.kernels={args.kernels}",
        ]
        with initialize_config_module("specdec.configs", version_base="1.3"):
            self.config = read_config(compose("config", ["experiment=headline", *overrides]))
        self.config.data.path = str(args.data / "spec_bench/question.jsonl")
        self.args, self.target = args, build.build_target(self.config)
        self.threads = self.target.kernels.threads
        drafter = build.build_drafter(self.config.drafter)
        self.drafting = Engine(self.target, drafter, build.build_gate(self.config))
        self.conversations = build.read_data(self.config.data)
        self.prompts = [self.target.encode(c.messages()) for c in self.conversations]

    @cached_property
    def llama(self) -> llama_peer.LlamaCpp:
        return self._load_llama(flash=False)

    def passes(self) -> dict[str, Any]:
        target, llama = self.target, self.llama
        small = specdec.load_target(SMALL, weights="q8", kernels=self.args.kernels)
        probe, sizes = VerifyProbe(target), [own.network.nbytes for own in (target, small)]
        llama.time_pass(0, CONTEXT, 1)
        jobs: dict[str, Timed] = {
            "read": MemoryReader(sizes[0], self.threads),
            "small step": partial(VerifyProbe(small), CONTEXT, 1),
        }
        for rows in (1, 8):
            jobs[f"{rows}"] = partial(probe, CONTEXT, rows)
            jobs[f"llama.cpp {rows}"] = partial(llama.time_pass, CONTEXT, rows, rows)
            jobs[f"long {rows}"] = partial(probe, LONG_CONTEXT, rows)
        times = interleaved({name: partial(_warmed, job) for name, job in jobs.items()}, 21)

        request = Request(list(range(100, 100 + PREFILL)), max_tokens=1)
        jobs = {"prefill": lambda: Engine(target).generate([request])[0].prefill_seconds}
        jobs["llama.cpp prefill"] = partial(llama.time_pass, 0, PREFILL, 1)
        jobs["flash"] = partial(self._load_llama(flash=True).time_pass, 0, PREFILL, 1)
        times |= interleaved({name: partial(_settled, job) for name, job in jobs.items()}, 3)
        times["llama.cpp prefill"] = min(times["llama.cpp prefill"], times.pop("flash"))
        return {"ms": times, "bytes": sizes[0], "small bytes": sizes[1]}

    def settings(self) -> dict[str, Any]:
        """llama.cpp's tokens a second with each of its settings, on training prompts."""
        texts = [
            self._text(self.target.encode(p)) for (p,) in tuning_prompts(self.args.data, 1).values()
        ]
        choices = [*llama_peer.DRAFT_SETTINGS, *llama_peer.NGRAM_SETTINGS]
        found = [[self.llama.speculative(text, 64, own) for own in choices] for text in texts]
        tokens, seconds = np.sum(found, axis=0).T
        return dict(zip(choices, (tokens / seconds).tolist(), strict=True))

    def decoding(self, rates: dict[str, float]) -> list[dict[str, Any]]:
        """The first turn of each prompt. The systems take turns at going first."""
        found = []
        for i, (own, prompt) in enumerate(zip(self.conversations, self.prompts, strict=True)):
            arms = self._arms(prompt, self.config.max_tokens, rates)
            row = _take_turns(arms, i)
            found.append({"prompt_id": own.prompt_id, "category": own.category, "timed": row})
            print(own.category, {name: f"{n / s:.1f}" for name, (n, s) in row.items()}, flush=True)
        return found

    def slow(self, rates: dict[str, float]) -> dict[str, Any]:
        """Every system on the shortest prompt with a long enough answer, and each one's KL."""
        from experiments.peers.slow_peers import MlxLm, Transformers

        target = self.target
        answers = [
            specdec.generate(target, p, max_tokens=64) for p in sorted(self.prompts, key=len)[:5]
        ]
        texts = [answer.prompt_tokens + answer.tokens for answer in answers]
        prompt = next(answer.prompt_tokens for answer in answers if len(answer.tokens) > 32)
        torch, mlx = (
            Transformers(target.name, SMALL, self.threads),
            MlxLm(target.name, SMALL, prompt),
        )

        def kl(logits_of: Callable[[list[int]], Any], texts: list[list[int]]) -> dict[str, float]:
            found = np.vstack([np.array(logits_of(text)) for text in texts])
            return distance(np.vstack([exact(tuple(text)) for text in texts]), found)

        exact = cache(lambda text: torch.logits(list(text)))
        systems: dict[str, Any] = {
            "specdec": target.logits,
            "llama.cpp": lambda t: self.llama.forward(t, 0, len(t)),
        }
        quality = {name: kl(own, texts) for name, own in systems.items()}
        systems["mlx-lm"] = lambda text: mlx.logits
        short = {name: kl(own, [prompt[:-1]]) for name, own in systems.items()}

        arms = self._arms(prompt, 32, rates)
        for label, drafts in [("plain", False), ("draft model", True)]:
            arms[f"mlx-lm, {label}"] = partial(mlx.decode, 6, drafts)
            arms[f"transformers, {label}"] = partial(torch.decode, prompt, 32, drafts)
        return {"timed": _take_turns(arms, 0), "quality": quality, "short quality": short}

    def _arms(self, prompt: list[int], most: int, rates: dict[str, float]) -> dict[str, Timed]:
        def ours(engine: Engine) -> tuple[int, float]:
            (result,) = engine.generate([Request(prompt, most)])
            return len(result.tokens) - 1, result.decode_seconds

        def theirs(choices: list[str]) -> tuple[int, float]:
            return self.llama.speculative(
                self._text(prompt), most, max(choices, key=rates.__getitem__)
            )

        return {
            "specdec, plain": partial(ours, Engine(self.target)),
            "specdec, headline": partial(ours, self.drafting),
            "llama.cpp, plain": partial(self.llama.plain, prompt, most, self.target.end_tokens),
            "llama.cpp, draft model": partial(theirs, llama_peer.DRAFT_SETTINGS),
            "llama.cpp, n-gram": partial(theirs, llama_peer.NGRAM_SETTINGS),
        }

    def _load_llama(self, flash: bool) -> llama_peer.LlamaCpp:
        return llama_peer.LlamaCpp(
            self.args.llama_cpp, Path("build/gguf"), self.target.name, SMALL, self.threads, flash
        )

    def _text(self, tokens: list[int]) -> str:
        return self.target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _settled(job: Timed) -> Any:
    time.sleep(SETTLE_SECONDS)
    return job()


def _warmed(job: Timed) -> float:
    _settled(job)
    return job()


def _take_turns(arms: dict[str, Timed], first: int) -> dict[str, Any]:
    names = list(arms)
    found = {name: _settled(arms[name]) for name in np.roll(names, -first).tolist()}
    return {name: found[name] for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--llama-cpp", type=Path, default=Path("build/llama.cpp-auto"))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("outputs/peers.json"))
    args = parser.parse_args()
    bench = Bench(args)
    results = json.loads(args.output.read_bytes()) if args.output.exists() else {}
    key = cost_key(bench.target) | {name: getattr(bench.config, name) for name in KEYED_OPTIONS}
    key |= {"prompt_hash": prompt_hash(bench.conversations), "llama.cpp": args.llama_cpp.name}
    if results.setdefault("key", key) != key:
        parser.error(f"{args.output} is from another machine or other options. Move it away.")
    parts: dict[str, Timed] = {
        "passes": bench.passes,
        "settings": bench.settings,
        "decoding": lambda: bench.decoding(results["settings"]),
        "slow": lambda: bench.slow(results["settings"]),
    }
    for name in [name for name in parts if name not in results]:
        print(f"Measuring: {name}", flush=True)
        results[name] = parts[name]()
        write_json(args.output, {"format_version": 1} | results)
    for table in peer_tables(results):
        print(f"\n{table.text()}")


if __name__ == "__main__":
    main()
