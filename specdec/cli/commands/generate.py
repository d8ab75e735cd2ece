"""`specdec generate`: streams the answer to one prompt."""

import logging
import os
import sys
from dataclasses import asdict, replace
from typing import Any

from specdec.chat.encoding import with_images
from specdec.cli import build
from specdec.cli.job import Job
from specdec.cli.terminal import visible, write_raw
from specdec.engine import Engine, Generation
from specdec.errors import SpecdecError
from specdec.options.schema import Config
from specdec.runs.inputs import encoder_of
from specdec.speculation import Drafter
from specdec.store.job import hold
from specdec.store.kinds import GENERATION
from specdec.store.record import RecordFolder

log = logging.getLogger(__name__)

PYTHON_ONLY = ("cached_tokens", "logprobs", "prompt_logprobs", "taps", "kinds")
COLOURS = {"accepted": 36, "corrected": 33, "plain": 39}  # cyan, yellow, the default


def main(config: Config, job: Job) -> None:
    if config.output_dir is None:  # only times that are kept are worth waiting for the cores
        _generate(config)
        return
    folder = RecordFolder(GENERATION, job.folder, "prompt_tokens")
    with hold(folder, threads=build.thread_count(config)):
        folder.save(_generate(config))


def _generate(config: Config) -> dict[str, Any]:
    """Prints the answer, and returns the fields of generation.json."""
    if config.prompt is None or not config.prompt.strip():
        raise SpecdecError('The prompt is empty. Give one, as in prompt="Why is the sky blue?".')
    prompt = with_images(config.prompt, build.images(config))
    arm = build.plan(config)
    drafter, rule = arm.drafter, arm.rule
    encode = encoder_of(arm.target)
    request = replace(arm.request, prompt=encode(prompt, config.chat.template_kwargs))

    target = build.build_target(config)
    log.info(target.describe())
    engine = Engine(target, drafter, arm.gate, arm.costs, accept=rule)
    shows_colour = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    coloured = bool(drafter and shows_colour) and not os.environ.get("NO_COLOR")
    for chunk in engine.stream([request]):
        if coloured:
            write_raw("".join(_paint(*piece) for piece in chunk.pieces))
        else:  # a file or a pipe gets the text exactly
            write_raw(visible(chunk.text) if sys.stdout.isatty() else chunk.text)
    result = chunk.result
    assert result is not None  # the last chunk holds it
    write_raw("\n")
    print(_footer(result, _labels(drafter, coloured, rule.lossy), target.is_timed), file=sys.stderr)
    fields = {name: value for name, value in asdict(result).items() if name not in PYTHON_ONLY}
    for round in fields["rounds"]:
        del round["confidences"]  # JSON cannot hold a NaN, which a drafter may give
    if not target.is_timed:
        for record in (fields, *fields["rounds"]):
            record |= {name: None for name in record if name.endswith(("_seconds", "_ms"))}
    return {"lossy": rule.lossy, **fields}


def _labels(drafter: Drafter | None, coloured: bool, lossy: bool) -> list[str]:
    labels = []
    if drafter and drafter.needs_continuation:
        labels.append("synthetic drafter")
    if coloured:
        labels.append(" ".join(_paint(kind, kind) for kind in COLOURS))
    if lossy:
        labels.append("lossy rule")
    return labels


def _paint(text: str, kind: str) -> str:
    return f"\x1b[{COLOURS[kind]}m{visible(text)}\x1b[39m"


def _footer(result: Generation, labels: list[str], is_timed: bool) -> str:
    parts = [f"{len(result.tokens)} tokens", f"ended by {result.finish_reason}"]
    if result.rounds:
        decoded = len(result.tokens) - 1
        forced = sum(round.notes.get("forced", 0) for round in result.rounds)
        speed = f"{decoded / result.decode_seconds:.1f} tokens a second"
        each = f"{(decoded - forced) / len(result.rounds):.2f} a round"
        first = f"first after {result.first_token_seconds:.2f} s"
        parts += [speed, each, first] if is_timed else [each, "not timed"]
    return f"[{'; '.join([', '.join(parts), *labels])}]"
