"""`specdec run`: decodes prompts with and without drafters, records both, and prints a table."""

import re
from dataclasses import replace
from pathlib import Path

from specdec.analysis import format_summaries
from specdec.api import make_decoder
from specdec.cli import build
from specdec.cli.config import Config, to_yaml
from specdec.errors import SpecdecError
from specdec.runs import (
    Conversation,
    RunWriter,
    check_lengths,
    compare,
    make_manifest,
    read_prompts,
    select_prompts,
)
from specdec.target import prompt_encoder


def main(config: Config, folder: Path) -> None:
    # All that can be refused is checked before the slow steps.
    jobs = _jobs(config, folder)
    drafters = [build.build_drafter(job.drafter) for job in jobs.values()]
    gate, request = build.build_gate(config), build.build_request(config)
    given, conversations = build.given_costs(config), read_conversations(config)
    writers = [RunWriter(path, to_yaml(job)) for path, job in jobs.items()]
    check_lengths(conversations, prompt_encoder(config.target.path))

    target = build.build_target(config)
    costs = build.fitting_costs(given, target, [drafter for drafter in drafters if drafter])
    decoders = [
        make_decoder(
            target, d, gate, costs, accept=config.accept.rule, batch_size=config.batch_size
        )
        for d in drafters
    ]
    for writer, decoder in zip(writers, decoders, strict=True):
        writer.start(make_manifest(decoder, conversations, costs), costs)
    try:
        for pairs in compare(decoders, conversations, request):
            for writer, pair in zip(writers, pairs, strict=True):
                writer.add(pair)
    finally:
        for writer in writers:
            writer.write_rounds()

    summaries = [writer.finish() for writer in writers]
    batches = f", {config.batch_size} at a time" if config.batch_size > 1 else ""
    print(f"\n{target.describe()}")
    print(f"{len(conversations)} prompts{batches}, up to {config.max_tokens} new tokens each")
    print(f"\n{format_summaries(summaries)}\n\nRecords are in {folder}")


def _jobs(config: Config, folder: Path) -> dict[Path, Config]:
    """Each drafter under `also` gets a whole run of its own, in a subfolder."""
    jobs = {folder: config}
    for name, node in config.also.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecdecError(f"{name!r} under `also` names a folder. Use letters and digits.")
        jobs[folder / name] = replace(config, drafter=node, also={})
    return jobs


def read_conversations(config: Config) -> list[Conversation]:
    data = config.data
    if config.prompt is None:
        return select_prompts(read_prompts(data.path), data.categories, data.limit, data.seed)
    if data.path is not None:
        raise SpecdecError("Both prompt= and data.path= are given. Leave one out.")
    return [Conversation("prompt", "", (config.prompt,))]
