"""specdec beside its peers, on `experiment=headline`.

Each part is kept in --output as it ends, and is not measured again. Run nothing else meanwhile.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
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
from experiments.peers.ik_llama_peer import PROGRAMS, IkLlamaCpp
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
ENGINES = ("llama.cpp", "ik_llama.cpp", "OpenVINO", "slow")  # the last is mlx-lm and transformers
# Each part, with the engine that it needs.
PARTS = {"quality": None, "passes": "llama.cpp", "settings": None, "decoding": None, "slow": "slow"}
KEYED_OPTIONS = ("drafter", "gate", "max_tokens")
# The formats that also run in their engine's speculative modes.
OURS, LLAMA, OPENVINO = "specdec q4-calibrated", "llama.cpp Q4_0 imatrix", "OpenVINO int4"
IK_LLAMA = "ik_llama.cpp Q4_0 imatrix"
SPECULATING = (OURS, LLAMA, IK_LLAMA, OPENVINO)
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
        peers: dict[str, Peer] = {OURS: Specdec(self.target, *drafting)}
        if "llama.cpp" in args.engines:
            uncalibrated = specdec.load_target(name, weights="q4", kernels=args.kernels)
            peers["specdec q4"] = Specdec(uncalibrated)
            for format in ("Q4_0 imatrix", "Q4_0", "Q4_K_M imatrix"):
                peers[f"llama.cpp {format}"] = self._load_llama(format)
        if "ik_llama.cpp" in args.engines:
            for format in ("Q4_0 imatrix", "IQ4_XS imatrix"):
                files = self._gguf_files("ik_llama.cpp", args.ik_llama_cpp / "build", format)
                peers[f"ik_llama.cpp {format}"] = IkLlamaCpp(args.ik_llama_cpp, *files, self.target)
        if "OpenVINO" in args.engines:
            peers[OPENVINO] = OpenVino(args.openvino, FILES, name, SMALL, self.threads)
        return peers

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
        """The peers' modes with each of their settings, on training prompts."""
        prompts = [self.target.encode(p) for (p,) in tuning_prompts(self.args.data, 1).values()]
        rates = {}
        for name, peer in self.peers.items():
            for mode, choices in _modes(name, peer).items():
                if len(choices) == 1:
                    continue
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
            for mode in _modes(name, peer):
                by_choice = rates.get(arm := f"{name}, {mode}", {"": 0.0})
                arms[arm] = partial(
                    peer.decode, prompt, most, mode, max(by_choice, key=by_choice.__getitem__)
                )
        return arms

    def _load_llama(self, format: str, flash: bool = False) -> LlamaCpp:
        build = self.args.llama_cpp
        return LlamaCpp(build, *self._gguf_files("llama.cpp", build, format), self.target, flash)

    def _gguf_files(self, engine: str, build: Path, format: str) -> tuple[Path, Path]:
        """The target in that format, and its drafter."""
        model = quantised(engine, build, FILES, self.target.name, format)
        return model, quantised(engine, build, FILES, SMALL, "Q8_0")


def _modes(name: str, peer: Peer) -> dict[str, Sequence[str]]:
    modes = {"plain": [""], **peer.settings}
    return modes if name in SPECULATING else {"plain": modes["plain"]}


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
    parser.add_argument("--ik-llama-cpp", type=Path, help="its checkout, built in build/")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="by default, all there are")
    parser.add_argument("--openvino", type=Path, default=Path("build/openvino"))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("outputs/peers.json"))
    args = parser.parse_args()
    args.engines = args.engines or [e for e in ENGINES if e != "ik_llama.cpp" or args.ik_llama_cpp]
    if "ik_llama.cpp" in args.engines:
        for program in PROGRAMS:
            if not (args.ik_llama_cpp and (args.ik_llama_cpp / "build/bin" / program).exists()):
                parser.error(f"--ik-llama-cpp must name a checkout that has build/bin/{program}.")
    bench = Bench(args)
    results = json.loads(args.output.read_bytes()) if args.output.exists() else {}
    key = cost_key(bench.target) | {name: getattr(bench.config, name) for name in KEYED_OPTIONS}
    key |= {"prompt_hash": prompt_hash(bench.conversations), "engines": args.engines}
    if "llama.cpp" in args.engines:
        key["llama.cpp"] = args.llama_cpp.name
    if results.setdefault("key", key) != key:
        parser.error(f"{args.output} is from another machine or other options. Move it away.")
    del bench
    for part, engine in PARTS.items():
        if part in results or engine not in (None, *args.engines):
            continue
        print(f"Measuring: {part}", flush=True)
        # A process for each part, since the peers keep their memory, and together need over 23 GB.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results[part] = pool.submit(_measure, args, part, results).result()
        write_json(args.output, {"format_version": 2} | results)
    for table in peer_tables(results):
        print(f"\n{table.text()}")


if __name__ == "__main__":
    main()
