"""specdec beside llama.cpp, OpenVINO, mlx-lm and transformers, on `experiment=headline`.

Each part is kept in --output as it ends, and is not measured again. Run nothing else meanwhile.
"""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, cast

import numpy as np

import specdec
from experiments.benchmarks.common import distance, interleaved, smollm2
from experiments.benchmarks.floors import Floors
from experiments.benchmarks.rounding import unseen_texts
from experiments.drafters.prompts import tuning_prompts
from experiments.peers.llama_models import quantised
from experiments.peers.llama_peer import LlamaCpp
from experiments.peers.openvino_peer import OpenVino
from experiments.peers.peer import Peer
from experiments.peers.results import peer_tables
from experiments.peers.specdec_peer import Specdec
from specdec.cli import build
from specdec.costs.store import cost_key
from specdec.costs.timers import VerifyTimer
from specdec.engine import Engine, Request
from specdec.options.config import compose_config
from specdec.runs.manifest import prompt_hash
from specdec.store.files import write_json

SMALL = smollm2("135M")
CONTEXT, LONG_CONTEXT, PREFILL = 128, 4000, 512
SETTLE_SECONDS = 0.05  # for the last system's threads to stop spinning
PARTS = ("quality", "passes", "settings", "decoding", "slow")
KEYED_OPTIONS = ("drafter", "gate", "max_tokens")
# The formats that also run in their engine's speculative modes.
OURS, LLAMA, OPENVINO = "specdec q4-calibrated", "llama.cpp Q4_0 imatrix", "OpenVINO int4"
FILES = Path("build/models")
Timed = Callable[[], Any]
Rates = dict[str, dict[str, float]]  # for each arm, tokens a second by setting


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        overrides = [
            "data=spec-bench",
            f"data.limit={args.prompts}",
            f"target.kernels={args.kernels}",
        ]
        self.config = compose_config(["experiment=headline", *overrides])
        self.config.data.path = str(args.data / "spec_bench/question.jsonl")
        self.args, self.target = args, build.build_target(self.config)
        self.threads = self.target.kernels.threads
        self.conversations = build.read_data(self.config.data)
        self.prompts = [self.target.encode(c.messages()) for c in self.conversations]

    @cached_property
    def peers(self) -> dict[str, Peer]:
        args, name = self.args, self.target.name
        drafting = build.build_drafter(self.config.drafter), build.build_gate(self.config)
        return {
            OURS: Specdec(self.target, *drafting),
            "specdec q4": Specdec(specdec.load_target(name, weights="q4", kernels=args.kernels)),
            LLAMA: self._load_llama("Q4_0 imatrix"),
            "llama.cpp Q4_0": self._load_llama("Q4_0"),
            "llama.cpp Q4_K_M imatrix": self._load_llama("Q4_K_M imatrix"),
            OPENVINO: OpenVino(args.openvino, FILES, name, SMALL, self.threads),
        }

    def quality(self) -> dict[str, Any]:
        """Each format's size, and its distance from transformers in float32."""
        from experiments.peers.slow_peers import Transformers

        name = self.target.name
        texts, shared = unseen_texts(specdec.load_target(name), str(self.config.data.path))

        def logits(system: Peer | Transformers) -> np.ndarray:
            return np.vstack([system.logits(text[:-1])[shared:] for text in texts])

        exact = Transformers(name, SMALL, self.threads)
        reference, parameters = logits(exact), exact.parameters
        del exact
        return {
            label: distance(reference, logits(peer)) | {"bits": 8 * peer.nbytes / parameters}
            for label, peer in self.peers.items()
        }

    def passes(self) -> dict[str, Any]:
        target, llama = self.target, cast(LlamaCpp, self.peers[LLAMA])
        small = specdec.load_target(SMALL, weights="q8", kernels=self.args.kernels)
        timer, sizes = VerifyTimer(target), [model.network.nbytes for model in (target, small)]
        llama.time_pass(0, CONTEXT, 1)
        jobs: dict[str, Timed] = {
            "read": Floors(sizes[0], self.threads).reading(),
            "small step": partial(VerifyTimer(small), CONTEXT, 1),
        }
        for rows in (1, 8):
            jobs[f"{rows}"] = partial(timer, CONTEXT, rows)
            jobs[f"llama.cpp {rows}"] = partial(llama.time_pass, CONTEXT, rows, rows)
            jobs[f"long {rows}"] = partial(timer, LONG_CONTEXT, rows)
        times = interleaved({name: partial(_warmed, job) for name, job in jobs.items()}, 21)

        request = Request(list(range(100, 100 + PREFILL)), max_tokens=1)
        jobs = {"prefill": lambda: Engine(target).generate([request])[0].prefill_seconds}
        jobs["llama.cpp prefill"] = partial(llama.time_pass, 0, PREFILL, 1)
        jobs["flash"] = partial(self._load_llama("Q4_0 imatrix", True).time_pass, 0, PREFILL, 1)
        times |= interleaved({name: partial(_settled, job) for name, job in jobs.items()}, 3)
        times["llama.cpp prefill"] = min(times["llama.cpp prefill"], times.pop("flash"))
        return {"ms": times, "bytes": sizes[0], "small bytes": sizes[1]}

    def settings(self) -> Rates:
        """The peers' speculative modes with each of their settings, on training prompts."""
        prompts = [self.target.encode(p) for (p,) in tuning_prompts(self.args.data, 1).values()]
        rates = {}
        for name in (LLAMA, OPENVINO):
            peer = self.peers[name]
            for mode, choices in peer.settings.items():
                found = [[peer.decode(p, 64, mode, choice) for choice in choices] for p in prompts]
                tokens, seconds = np.sum(found, axis=0).T
                own_rates = zip(choices, (tokens / seconds).tolist(), strict=True)
                rates[f"{name}, {mode}"] = dict(own_rates)
        return rates

    def decoding(self, rates: Rates) -> list[dict[str, Any]]:
        """The first turn of each prompt. The systems take turns at going first."""
        found = []
        for i, (conversation, prompt) in enumerate(
            zip(self.conversations, self.prompts, strict=True)
        ):
            arms = self._arms(prompt, self.config.max_tokens, rates)
            row = _take_turns(arms, i)
            found.append(
                {
                    "prompt_id": conversation.prompt_id,
                    "category": conversation.category,
                    "timed": row,
                }
            )
            print(
                conversation.category,
                {name: f"{n / s:.1f}" for name, (n, s) in row.items()},
                flush=True,
            )
        return found

    def slow(self) -> dict[str, Any]:
        """mlx-lm and transformers, on the shortest prompt with a long enough answer."""
        from experiments.peers.slow_peers import MlxLm, Transformers

        name, ours = self.target.name, Specdec(self.target)
        by_length = sorted(self.prompts, key=len)
        prompt = next(p for p in by_length if ours.decode(p, 33, "plain", "")[0] == 32)
        torch, mlx = Transformers(name, SMALL, self.threads), MlxLm(name, SMALL, prompt)
        arms: dict[str, Timed] = {f"{OURS}, plain": partial(ours.decode, prompt, 32, "plain", "")}
        for label, drafts in [("plain", False), ("draft model", True)]:
            arms[f"mlx-lm q4, {label}"] = partial(mlx.decode, 6, drafts)
            arms[f"transformers float32, {label}"] = partial(torch.decode, prompt, 32, drafts)
        return _take_turns(arms, 0)

    def _arms(self, prompt: list[int], most: int, rates: Rates) -> dict[str, Timed]:
        arms: dict[str, Timed] = {}
        for name, peer in self.peers.items():
            for mode in ["plain", *(peer.settings if name in (OURS, LLAMA, OPENVINO) else ())]:
                by_choice = rates.get(arm := f"{name}, {mode}", {"": 0.0})
                arms[arm] = partial(
                    peer.decode, prompt, most, mode, max(by_choice, key=by_choice.__getitem__)
                )
        return arms

    def _load_llama(self, format: str, flash: bool = False) -> LlamaCpp:
        build = self.args.llama_cpp
        model = quantised(build, FILES, self.target.name, format)
        return LlamaCpp(build, model, quantised(build, FILES, SMALL, "Q8_0"), self.target, flash)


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


def _measure(args: argparse.Namespace, part: str, results: dict[str, Any]) -> Any:
    bench = Bench(args)
    return bench.decoding(results["settings"]) if part == "decoding" else getattr(bench, part)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--llama-cpp", type=Path, default=Path("build/llama.cpp-auto"))
    parser.add_argument("--openvino", type=Path, default=Path("build/openvino"))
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
    del bench
    for part in [part for part in PARTS if part not in results]:
        print(f"Measuring: {part}", flush=True)
        # A process for each part, since the peers keep their memory, and together need over 23 GB.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results[part] = pool.submit(_measure, args, part, results).result()
        write_json(args.output, {"format_version": 2} | results)
    for table in peer_tables(results):
        print(f"\n{table.text()}")


if __name__ == "__main__":
    main()
