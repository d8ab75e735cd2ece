"""What the benchmark scripts share."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Hashable, Mapping
from statistics import median
from typing import TypeVar

import numpy as np
from scipy.special import log_softmax

import specdec
from specdec.system.machine import describe_hardware

Name = TypeVar("Name", bound=Hashable)


def smollm2(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def make_parser(description: str | None, size: str, weights: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=smollm2(size), help="a hub name or a folder")
    parser.add_argument("--weights", default=weights)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int)
    return parser


def load(args: argparse.Namespace, kv_bits: int | None = None) -> specdec.Target:
    target = specdec.load_target(
        args.model,
        weights=args.weights,
        kernels=args.kernels,
        threads=args.threads,
        kv_bits=kv_bits,
    )
    print(f"{target.describe()}; {describe_hardware()}\n")
    return target


def run_module(module: str, *words: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, words)], check=True)


def interleaved(jobs: Mapping[Name, Callable[[], float]], repeats: int) -> dict[Name, float]:
    """Each job returns its seconds. They take turns, so that all meet the same noise."""
    sweeps = [{name: job() for name, job in jobs.items()} for _ in range(repeats + 1)]
    return {name: 1000 * median(sweep[name] for sweep in sweeps[1:]) for name in jobs}


def distance(reference: np.ndarray, logits: np.ndarray) -> dict[str, float]:
    """The mean KL from the reference, and how often the two have the same best token."""
    kl = 0.0
    for first in range(0, len(logits), 64):
        p, q = (
            log_softmax(x[first : first + 64].astype(np.float64), axis=1)
            for x in (reference, logits)
        )
        kl += float((np.exp(p) * (p - q)).sum())
    same = reference.argmax(axis=1) == logits.argmax(axis=1)
    return {"kl": kl / len(same), "top_1": float(same.mean()), "positions": len(same)}
