"""`specdec run`: decodes prompts with and without drafters, records both, and prints a table."""

import gc
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.analysis import format_summaries
from specdec.api import make_decoder
from specdec.cli import build
from specdec.cli.config import Config, to_yaml
from specdec.cli.default_folder import check_folder
from specdec.cli.job import Job
from specdec.costs import CostTable
from specdec.engine import Decoder, Drafter, Request
from specdec.errors import SpecdecError
from specdec.files import writing_to
from specdec.runs import Conversation, RunWriter, check_lengths, compare, make_manifest
from specdec.runs.compare import Answers
from specdec.runs.cores import timed_job
from specdec.runs.manifest import prompt_hash
from specdec.target import prompt_encoder
from specdec.target.checkpoint import find_checkpoint

log = logging.getLogger(__name__)


def main(config: Config, job: Job) -> None:
    # All that can be refused is checked before the slow steps.
    parts = _parts(config, job.folder)
    drafters = [build.build_drafter(part.drafter) for part in parts.values()]
    gate, request = build.build_gate(config), build.build_request(config)
    given, conversations = build.given_costs(config), build.read_conversations(config)
    for folder, part in parts.items():
        check_folder(folder, part)
    writers = [RunWriter(folder, to_yaml(part)) for folder, part in parts.items()]
    if job.skips_finished(config) and all(
        _is_finished(w, part, drafter, conversations)
        for w, part, drafter in zip(writers, parts.values(), drafters, strict=True)
    ):
        summaries = [writer.saved("summary.json") for writer in writers]
        print(f"Finished before, so skipped.\n\n{format_summaries(summaries)}")
        for writer in writers:
            job.tracker.publish(writer.folder, skipped=True)
        return
    check_lengths(conversations, prompt_encoder(config.target.path))

    target = build.build_target(config)
    costs = build.fitting_costs(given, target, [drafter for drafter in drafters if drafter])
    options: dict[str, Any] = {"accept": config.accept.rule, "batch_size": config.batch_size}
    decoders = [make_decoder(target, d, gate, costs, **options) for d in drafters]
    with writing_to(job.folder):
        if earlier := _start_or_resume(writers, decoders, conversations, costs):
            saved = CostTable.load(job.folder / "costs.json")  # the gate goes on with its prices
            decoders = [make_decoder(target, d, gate, saved, **options) for d in drafters]
        summaries = _measure(writers, decoders, conversations, request, earlier)

    for writer in writers:
        job.tracker.publish(writer.folder)
    batches = f", {config.batch_size} at a time" if config.batch_size > 1 else ""
    print(f"\n{target.describe()}")
    print(f"{len(conversations)} prompts{batches}, up to {config.max_tokens} new tokens each")
    print(f"\n{format_summaries(summaries)}\n\nRecords are in {job.folder}")


def _parts(config: Config, folder: Path) -> dict[Path, Config]:
    """Each drafter under `also` gets a whole run of its own, in a subfolder."""
    parts = {folder: config}
    for name, node in config.also.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecdecError(f"{name!r} under `also` names a folder. Use letters and digits.")
        parts[folder / name] = replace(config, drafter=node, also={})
    return parts


def _is_finished(
    writer: RunWriter, config: Config, drafter: Drafter | None, conversations: list[Conversation]
) -> bool:
    """The same options may have come to name other prompts, or other weights."""
    saved = writer.saved("manifest.json")
    if not writer.saved("summary.json") or saved.get("prompt_hash") != prompt_hash(conversations):
        return False
    if config.target.adapter is None and not _names_a_file(config.drafter):  # nothing need load
        return saved["model_revision"] == find_checkpoint(config.target.path).revision
    target = build.build_target(config)
    if drafter is not None:
        drafter.attach(target)
    drafter_key = drafter and drafter.cost_key
    return (saved["model_revision"], saved["drafter_key"]) == (target.revision, drafter_key)


def _names_a_file(node: object) -> bool:
    if isinstance(node, dict):
        return any(map(_names_a_file, node.values()))
    return isinstance(node, str) and os.path.exists(node)


def _start_or_resume(
    writers: Sequence[RunWriter],
    decoders: Sequence[Decoder],
    conversations: list[Conversation],
    costs: CostTable,
) -> Answers:
    """Returns the turns that need not be decoded again."""
    manifests = [make_manifest(decoder, conversations, costs) for decoder in decoders]
    answered = [w.answered(manifest) for w, manifest in zip(writers, manifests, strict=True)]
    earlier = {turn: text for turn, text in answered[0].items() if all(turn in a for a in answered)}
    if earlier:
        log.info("Resuming after %d outputs.", len(earlier))
    for writer, manifest in zip(writers, manifests, strict=True):
        writer.resume(earlier) if earlier else writer.start(manifest, costs)
    return earlier


def _measure(
    writers: Sequence[RunWriter],
    decoders: Sequence[Decoder],
    conversations: list[Conversation],
    request: Request,
    earlier: Answers,
) -> list[dict[str, Any]]:
    gc.collect()  # what an earlier job of the sweep left must not count as this one's
    mx.clear_cache()
    mx.reset_peak_memory()
    try:
        with timed_job(decoders[0].target.kernels) as shares_cores:
            shared_before = shares_cores()
            for pairs in compare(decoders, conversations, request, earlier):
                shared = shares_cores()
                for writer, pair in zip(writers, pairs, strict=True):
                    writer.add(pair, shared_before or shared)
                shared_before = shared
    except BaseException:
        for writer in writers:
            with suppress(OSError):  # the journal has them too
                writer.write_rounds()
        raise
    for writer in writers:
        writer.write_rounds()
    summaries = [writer.finish(peak_memory_mb=mx.get_peak_memory() / 1e6) for writer in writers]
    for writer in writers:
        writer.tidy()
    return summaries
