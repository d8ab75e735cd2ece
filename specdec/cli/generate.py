"""`specdec generate`: streams the answer to one prompt."""

import logging
import os
import sys
from dataclasses import asdict, replace

from specdec.api import make_decoder
from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.engine import Generation
from specdec.errors import SpecdecError
from specdec.files import write_json
from specdec.target import prompt_encoder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
COLOURS = {"accepted": 36, "corrected": 33, "plain": 39}  # cyan, yellow, the default


def main(config: Config, job: Job) -> None:
    if config.prompt is None or not config.prompt.strip():
        raise SpecdecError('The prompt is empty. Give one, as in prompt="Why is the sky blue?".')
    drafter, gate = build.build_drafter(config.drafter), build.build_gate(config)
    request, costs = build.build_request(config), build.given_costs(config)
    request = replace(request, prompt=prompt_encoder(config.target.path)(config.prompt))

    target = build.build_target(config)
    log.info(target.describe())
    decoder = make_decoder(target, drafter, gate, costs, accept=config.accept.rule)
    shows_colour = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    coloured = drafter and shows_colour and not os.environ.get("NO_COLOR")
    for chunk in decoder.stream([request]):
        text = "".join(_paint(*piece) for piece in chunk.pieces) if coloured else chunk.text
        print(text, end="\n" if chunk.result else "", flush=True)
        if chunk.result:
            labels = ["synthetic drafter"] * bool(drafter and drafter.needs_continuation)
            labels += [" ".join(_paint(kind, kind) for kind in COLOURS)] * bool(coloured)
            log.info(_footer(chunk.result, labels + ["lossy rule"] * decoder.rule.lossy))
            if config.output_dir is not None:
                record: dict[str, object] = {
                    "format_version": FORMAT_VERSION,
                    "lossy": decoder.rule.lossy,
                }
                record |= asdict(chunk.result)
                write_json(job.folder / "generation.json", record)


def _paint(text: str, kind: str) -> str:
    return f"\x1b[{COLOURS[kind]}m{text}\x1b[39m"


def _footer(result: Generation, labels: list[str]) -> str:
    parts = [f"{len(result.tokens)} tokens", f"ended by {result.finish_reason}"]
    if result.rounds:
        decoded = len(result.tokens) - 1
        parts += [
            f"{decoded / result.decode_seconds:.1f} tokens a second",
            f"{decoded / len(result.rounds):.2f} a round",
            f"first after {result.first_token_seconds:.2f} s",
        ]
    return f"[{'; '.join([', '.join(parts), *labels])}]"
