"""`specdec generate`: streams the answer to one prompt."""

import logging
import os
import sys
from contextlib import nullcontext
from dataclasses import asdict, replace

from specdec.chat.encoding import with_images
from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.cli.terminal import visible, write_raw
from specdec.engine import Engine, Generation
from specdec.errors import SpecdecError
from specdec.speculation import Drafter
from specdec.store.formats import FileFormat
from specdec.store.record import RecordFolder, Save
from specdec.target import prompt_encoder

log = logging.getLogger(__name__)

READS = (
    *(
        "target",
        "drafter",
        "gate",
        "accept",
        "costs",
        "foreign_costs",
        "prompt",
        "image",
        "grammar",
    ),
    *build.REQUEST_OPTIONS,
)
FORMAT = FileFormat(1)
PYTHON_ONLY = ("cached_tokens", "logprobs", "prompt_logprobs", "taps", "kinds")
COLOURS = {"accepted": 36, "corrected": 33, "plain": 39}  # cyan, yellow, the default


def main(config: Config, job: Job) -> None:
    folder = RecordFolder(job.folder, "generation.json", FORMAT, "prompt_tokens")
    turn = nullcontext() if config.output_dir is None else build.cores_turn(config)
    with (
        folder.saving(config.output_dir is not None) as save,
        turn,
    ):
        _generate(config, save)


def _generate(config: Config, save: Save) -> None:
    if config.prompt is None or not config.prompt.strip():
        raise SpecdecError('The prompt is empty. Give one, as in prompt="Why is the sky blue?".')
    drafter, gate = build.build_drafter(config.drafter), build.build_gate(config)
    rule, costs = build.build_rule(config), build.given_costs(config)
    request = build.with_grammar(build.build_request(config), config)
    encode = prompt_encoder(config.target.path)
    prompt = with_images(config.prompt, build.images(config))
    request = replace(request, prompt=encode(prompt, config.chat.template_kwargs))

    target = build.build_target(config)
    log.info(target.describe())
    engine = Engine(target, drafter, gate, costs, accept=rule)
    shows_colour = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    coloured = bool(drafter and shows_colour) and not os.environ.get("NO_COLOR")
    for chunk in engine.stream([request]):
        if coloured:
            write_raw("".join(_paint(*piece) for piece in chunk.pieces))
        else:  # a file or a pipe gets the text exactly
            write_raw(visible(chunk.text) if sys.stdout.isatty() else chunk.text)
        if chunk.result:
            write_raw("\n")
            print(_footer(chunk.result, _labels(drafter, coloured, rule.lossy)), file=sys.stderr)
            fields = {k: v for k, v in asdict(chunk.result).items() if k not in PYTHON_ONLY}
            save({"lossy": rule.lossy, **fields})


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


def _footer(result: Generation, labels: list[str]) -> str:
    parts = [f"{len(result.tokens)} tokens", f"ended by {result.finish_reason}"]
    if result.rounds:
        decoded = len(result.tokens) - 1
        forced = sum(round.notes.get("forced", 0) for round in result.rounds)
        parts += [
            f"{decoded / result.decode_seconds:.1f} tokens a second",
            f"{(decoded - forced) / len(result.rounds):.2f} a round",
            f"first after {result.first_token_seconds:.2f} s",
        ]
    return f"[{'; '.join([', '.join(parts), *labels])}]"
