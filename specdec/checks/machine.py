"""Confirms that this machine's paths are lossless, and shows what they cost."""

import logging
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import mlx.core as mx

from specdec.checks.graph import TOLERANCE, graph_errors
from specdec.checks.speed import plain_speeds
from specdec.costs import CostTable
from specdec.costs.store import cost_key
from specdec.engine import Engine, Generation, Request
from specdec.errors import SpecdecError
from specdec.kernels import available_kernels
from specdec.kernels.metal.trial import metal_fault
from specdec.report.tables import format_curves
from specdec.store.home import without_home
from specdec.system.machine import PACKAGES
from specdec.system.memory import memory_size
from specdec.target import Rows, Target

log = logging.getLogger(__name__)


@dataclass
class MachineCheck:
    """What it prints is also kept, to be pasted into a bug report."""

    requests: Mapping[str, Request]  # by prompt id
    lines: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # these go to check.json
    failures: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        text = without_home(text)
        print(text, flush=True)
        self.lines += text.split("\n")

    def describe(
        self, target: Target, drafter_name: str, costs: CostTable, is_cached: bool
    ) -> None:
        here = cost_key(target)
        source = " (the cached table; `specdec tune` measures it again)" if is_cached else ""
        if costs.kind != "measured":
            source = f" (a hypothetical table: {costs.kind})"
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
        device = f"{here['device']} ({mx.device_info().get('architecture')})"
        self.say(f"\n{target.describe()}; drafter {drafter_name}\n{here['hardware']}; on {device}")
        self.say(f"{platform.platform()}, Python {platform.python_version()}\n{versions}")
        self.fields |= {**here, "costs": costs.kind, "verify_ms": None}
        if target.is_timed:
            self.say(f"\nVerify, in ms{source}\n{format_curves(costs.verify_ms, 'rows')}\n")
            self.fields["verify_ms"] = costs.verify_ms

    def check_identity(self, engine: Engine) -> None:
        target, total, found = engine.target, len(self.requests), self._divergences(engine)
        self.say(f"Identical to plain decoding: {total - len(found)} of {total} outputs")
        for prompt_id, (plain, divergence) in found.items():
            position, gap = int(divergence["position"]), abs(divergence["logit_gap"])
            tokens = plain.prompt_tokens + plain.tokens[:position]
            noise = width_noise(target, tokens, engine.gate.width + 1)
            if target.exact or gap > 2 * noise:
                self.failures[:] = ["outputs differ by more than rounding"]
            self.say(
                f"  {prompt_id} first differs at token {position}. The two logits are {gap:.3g} "
                f"apart, and the width alone moves a logit by {noise:.3g}."
            )
        self.fields["identical"] = 1 - len(found) / total
        self.fields["divergences"] = [{"prompt_id": id, **found[id][1]} for id in found]

    def check_speed(self, load: Callable[[], Target], unload: Callable[[], None]) -> None:
        log.info("Timing plain decoding beside mlx-lm.")
        ours, theirs = plain_speeds(load, unload, next(iter(self.requests.values())))
        self.say(
            f"Plain decoding: {ours:.3g} tokens/s; mlx-lm: {theirs:.3g}; ratio {ours / theirs:.2f}"
        )
        self.fields |= {"plain_tokens_per_second": ours, "mlx_lm_tokens_per_second": theirs}

    def check_graph(self, target: Target) -> None:
        """mlx-lm cannot run an export, so it is not timed beside that."""
        self.fields |= dict.fromkeys(("plain_tokens_per_second", "mlx_lm_tokens_per_second"))
        log.info("Comparing the graph's passes.")
        tokens = target.encode(next(iter(self.requests.values())).prompt)
        self.fields["graph_errors"] = errors = graph_errors(target, tokens)
        for against, error in errors.items():
            self.say(f"The graph's logits are within {error:.2%} of {against}")
            if not error <= TOLERANCE:
                self.failures.append(f"the graph's logits are far from {against}")

    def check_exact_mode(self, make_engine: Callable[[], Engine]) -> None:
        log.info("Trying target.exact=true.")
        total = len(self.requests)
        try:
            same = total - len(self._divergences(make_engine()))
        except SpecdecError as error:  # a user who asks for it gets this refusal, and no wrong text
            self.fields["exact_identical"] = None
            self.say(f"With target.exact=true: refused. {error}")
            return
        self.fields["exact_identical"] = same / total
        self.say(f"With target.exact=true: {same} of {total} outputs identical")
        if same < total:
            self.failures.append("the exact mode passed its self-check, but its outputs differ")

    def conclude(self) -> None:
        if "metal" in available_kernels():
            self.fields["metal_fault"] = fault = metal_fault()
            self.say(f"Our Metal kernels: {f'not usable, since {fault}' if fault else 'passed'}")
        self.say(f"Peak memory: {mx.get_peak_memory() / 1e9:.1f} of {memory_size() / 1e9:.0f} GB")
        self.say(f"Failed: {'; '.join(self.failures)}." if self.failures else "The check passed.")

    def _divergences(self, engine: Engine) -> dict[str, tuple[Generation, dict[str, float]]]:
        """For each prompt whose outputs differ: the plain one, and where they part."""
        target, requests = engine.target, self.requests.values()
        plains = Engine(target, batch_size=engine.batch_size).generate(requests)
        results = engine.generate(requests)
        if not any(round.drafted for result in results for round in result.rounds):
            raise SpecdecError("The drafter drafted nothing to check. Try drafter=synthetic.")
        return {
            prompt_id: (plain, divergence)
            for prompt_id, plain, result in zip(self.requests, plains, results, strict=True)
            if (divergence := find_divergence(target, plain, result))
        }


def find_divergence(
    target: Target, plain: Generation, other: Generation
) -> dict[str, float] | None:
    """The first position where the tokens differ, and how far apart the two tokens' logits are."""
    for position, (ours, theirs) in enumerate(zip(plain.tokens, other.tokens, strict=False)):
        if ours != theirs:
            logits = target.logits(plain.prompt_tokens + plain.tokens[:position], last=1)[0]
            return {"position": position, "logit_gap": float(logits[ours] - logits[theirs])}
    return None


def width_noise(target: Target, tokens: list[int], rows: int) -> float:
    """The most that a logit differs between one pass of `rows` rows and as many single steps."""
    rows = min(rows, len(tokens) - 1)
    caches = [target.new_cache(), target.new_cache()]  # two, so that rollback plays no part
    for cache in caches:
        target.forward([Rows(cache, tokens[:-rows], logits=0)])
        cache.commit()
    (wide,) = target.forward([Rows(caches[0], tokens[-rows:])])
    steps = mx.concatenate(
        [target.forward([Rows(caches[1], [t])])[0].logits for t in tokens[-rows:]]
    )
    return float(mx.abs(steps.astype(mx.float32) - wide.logits.astype(mx.float32)).max())
