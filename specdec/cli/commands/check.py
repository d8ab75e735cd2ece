"""`specdec check`: confirms that this machine's paths are lossless, and shows what they cost."""

import logging
import platform
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

import mlx.core as mx

from specdec.checks.machine import memory_size, plain_speeds, width_noise
from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.costs.store import cost_key
from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.gates import FixedGate
from specdec.kernels import available_kernels
from specdec.kernels.metal.trial import metal_fault
from specdec.report.tables import format_curves
from specdec.runs import check_lengths, compare
from specdec.runs.compare import Pair, Setup
from specdec.runs.inputs import fitting_costs
from specdec.runs.manifest import PACKAGES
from specdec.speculation import Drafter
from specdec.store.files import write_text
from specdec.store.formats import FileFormat
from specdec.store.home import home_folders
from specdec.store.record import RecordFolder

log = logging.getLogger(__name__)

READS = (
    *("target", "drafter", "accept", "costs", "foreign_costs", "prompt", "data", "batch_size"),
    *build.REQUEST_OPTIONS,
)
FORMAT = FileFormat(1)
PROMPTS, WIDTH, MAX_TOKENS = 3, 4, 48


@dataclass
class Findings:
    """What is printed is also kept, to be pasted into a bug report."""

    lines: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # of check.json
    failures: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        for home in home_folders():  # the path would reveal the user's name
            text = text.replace(home + "/", "~/")
        print(text, flush=True)
        self.lines += text.split("\n")


def main(config: Config, job: Job) -> None:
    folder = RecordFolder(job.folder, "check.json", FORMAT, "mlx_lm_tokens_per_second", "check.md")
    if build.build_drafter(config.drafter) is None:
        raise SpecdecError("There is nothing to check without a drafter. Try drafter=synthetic.")
    if config.sampling.temperature:
        raise SpecdecError("The check judges greedy decoding. Leave sampling.temperature at 0.")
    config.max_tokens = max(2 * WIDTH, min(config.max_tokens, MAX_TOKENS))
    config.data = replace(config.data, limit=config.data.limit or PROMPTS)
    found = Findings()
    with folder.saving(config.output_dir is not None) as save, build.cores_turn(config):
        prompt, could_be_exact = _check_identity(config, found)
        _check_speed(config, found, prompt)
        if could_be_exact:
            _check_exact_mode(config, found)
        if "metal" in available_kernels():
            found.fields["metal_fault"] = fault = metal_fault()
            found.say(f"Our Metal kernels: {f'not usable, since {fault}' if fault else 'passed'}")
        found.say(f"Peak memory: {mx.get_peak_memory() / 1e9:.1f} of {memory_size() / 1e9:.0f} GB")
        found.say(
            f"Failed: {'; '.join(found.failures)}." if found.failures else "The check passed."
        )
        save(found.fields)
        if config.output_dir is not None:  # as an indented block, in which any text stays text
            write_text(job.folder / "check.md", "".join(f"    {line}\n" for line in found.lines))
    if found.failures:
        raise SpecdecError(f"The check failed: {found.failures[0]}. Please report its output.")


def _check_identity(config: Config, found: Findings) -> tuple[list[int], bool]:
    """Returns a short prompt, and whether padding could make the target exact."""
    drafter, given = build.build_drafter(config.drafter), build.given_costs(config)
    assert drafter is not None
    build.build_request(config), build.build_rule(config)  # to refuse bad options early
    prompts, target = build.read_conversations(config), build.build_target(config)
    check_lengths(prompts, target.encode)
    costs, here = fitting_costs(given, target, [drafter]), cost_key(target)
    source = "" if given else " (the cached table; `specdec tune` measures it again)"
    if costs.kind != "measured":
        source = f" (a hypothetical table: {costs.kind})"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    device = f"{here['device']} ({mx.device_info().get('architecture')})"
    found.say(f"\n{target.describe()}; drafter {drafter.name}\n{here['hardware']}; on {device}")
    found.say(f"{platform.platform()}, Python {platform.python_version()}\n{versions}")
    found.say(f"\nVerify, in ms{source}\n{format_curves(costs.verify_ms, 'rows')}\n")

    pairs = _decode(config, drafter)
    forks = [(pair, pair.divergence) for pair in pairs if pair.divergence]
    found.say(f"Identical to plain decoding: {len(pairs) - len(forks)} of {len(pairs)} outputs")
    for pair, fork in forks:
        tokens = pair.plain.prompt_tokens + pair.plain.tokens[: int(fork["position"])]
        gap, noise = abs(fork["logit_gap"]), width_noise(target, tokens, WIDTH + 1)
        if target.exact or gap > 2 * noise:
            found.failures[:] = ["outputs differ by more than rounding"]
        found.say(
            f"  {pair.conversation.prompt_id} first differs at token {fork['position']}. The two "
            f"logits are {gap:.3g} apart, and the width alone moves a logit by {noise:.3g}."
        )
    found.fields |= {
        **here,
        "identical": 1 - len(forks) / len(pairs),
        "divergences": [{"prompt_id": p.conversation.prompt_id, **fork} for p, fork in forks],
        "costs": costs.kind,
        "verify_ms": costs.verify_ms,
    }
    return pairs[0].plain.prompt_tokens[-8:], target.network.tuned and not target.exact


def _decode(config: Config, drafter: Drafter) -> list[Pair]:
    """At a fixed width, to exercise rollback even where the cost gate would never draft."""
    options: dict[str, Any] = {"accept": build.build_rule(config), "batch_size": config.batch_size}
    engine = Engine(build.build_target(config), drafter, FixedGate(WIDTH), **options)
    prompts, request = build.read_conversations(config), build.build_request(config)
    pairs = [pair for (pair,) in compare([Setup(engine, request)], prompts)]
    if not any(round.drafted for pair in pairs for round in pair.drafted.rounds):
        raise SpecdecError(f"{drafter.name} drafted nothing to check. Try drafter=synthetic.")
    return pairs


def _check_speed(config: Config, found: Findings, prompt: list[int]) -> None:
    log.info("Timing plain decoding beside mlx-lm.")
    load, adapter = partial(build.build_target, config), config.target.adapter
    ours, theirs = plain_speeds(load, build.unload_target, adapter, prompt, config.max_tokens)
    found.say(
        f"Plain decoding: {ours:.3g} tokens/s; mlx-lm: {theirs:.3g}; ratio {ours / theirs:.2f}"
    )
    found.fields |= {"plain_tokens_per_second": ours, "mlx_lm_tokens_per_second": theirs}


def _check_exact_mode(config: Config, found: Findings) -> None:
    log.info("Trying target.exact=true.")
    config = replace(config, target=replace(config.target, exact=True))
    drafter = build.build_drafter(config.drafter)
    assert drafter is not None
    try:
        pairs = _decode(config, drafter)
    except SpecdecError as error:  # a user who asks for it gets this refusal, and no wrong text
        found.fields["exact_identical"] = None
        found.say(f"With target.exact=true: refused. {error}")
        return
    same = sum(not pair.divergence for pair in pairs)
    found.fields["exact_identical"] = same / len(pairs)
    found.say(f"With target.exact=true: {same} of {len(pairs)} outputs identical")
    if same < len(pairs):
        found.failures.append("the exact mode passed its self-check, but its outputs differ")
