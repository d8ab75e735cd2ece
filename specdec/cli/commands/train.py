"""`specdec train`: distils a drafter from the target's answers to some prompts."""

import inspect
import logging
import os
import shlex
from dataclasses import asdict, replace
from pathlib import Path

from specdec.chat.images import IMAGES_KEY
from specdec.cli import build
from specdec.cli.arguments import find_drafter
from specdec.cli.classes import make
from specdec.cli.hints import changed_options, option_word
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.learned import Loss
from specdec.options.saved import write_config
from specdec.options.schema import ChatConfig, Config, TargetConfig
from specdec.runs.arms import request_of
from specdec.runs.compare import check_lengths
from specdec.runs.inputs import encoder_of, loaded, pinned_options
from specdec.serving.kept_prompts import read_kept_prompts
from specdec.store.kinds import CONFIG
from specdec.target import Prompt
from specdec.training.answers import NO_IMAGES
from specdec.training.group import Group
from specdec.training.trainer import Trainer, check_trainable, check_training_options

log = logging.getLogger(__name__)


def main(config: Config, job: Job) -> None:
    folder = job.folder
    drafter = check_trainable(build.build_drafter(config.drafter), folder)
    options, data = config.train, config.data
    if isinstance(options.loss, dict) and "_target_" in options.loss:
        options = replace(options, loss=make(options.loss, Loss))  # type: ignore[type-abstract]
    check_training_options(options)
    if Group().size > 1 and config.output_dir is None:
        raise SpecdecError("Under mlx.launch, the processes need one folder. Give output_dir=.")
    request = request_of(config)
    has_prompts = (data.path or data.name) is not None
    if not (has_prompts or options.answers) or config.prompt is not None:
        raise SpecdecError("Training needs a file of prompts. Give data.path=FILE, and no prompt=.")
    prompts = _read_prompts(config) if has_prompts else []
    trainer = Trainer(drafter, loaded(build.lazy_target(config)), prompts, folder, request, options)
    if not trainer.group.leads:
        logging.getLogger("specdec").setLevel(logging.WARNING)
        with trainer.holding_folder():
            trainer.finish(config.batch_size)
        return
    with trainer.holding_folder():
        if not (was_finished := trainer.record.finished):
            write_config(folder, pinned_options(config, training=True))
            saved = os.path.join(os.curdir, folder, CONFIG)  # a bare name could start with -
            resume = shlex.join([saved, option_word("output_dir", str(folder))])
            log.info("If this stops, resume it with: specdec train %s", resume)
        record = trainer.finish(config.batch_size, job.tracker.log)
    job.tracker.publish(folder, skipped=was_finished)

    rate = record.anchors / max(record.seconds, 1e-9)
    print(
        f"\nTrained {drafter.recipe_name} ({record.parameters:,} parameters) on "
        f"{record.data['answer_tokens']:,} tokens of answers: {record.steps:,} steps in "
        f"{record.seconds:,.0f} s, or {rate:,.0f} tokens a second."
    )
    if record.evaluations:
        last = record.evaluations[-1]
        parts = ", ".join(
            f"{task} {rate:.2f}" for task, rate in last["by_category"].items() if task
        )
        print(
            f"Held-out tokens a round at width {options.width}: {last['tokens_per_round']:.2f}"
            + (f" ({parts})" if parts else "")
        )
    if _takes_path(type(drafter)):
        print(f"\nTime it with: specdec run {shlex.join(_naming_options(config, folder))}")
    else:
        print(f"\nTo time it, give its class a `path` argument, and set that to {folder}.")


def _read_prompts(config: Config) -> list[tuple[str, Prompt]]:
    """Each with its category."""
    if kept := read_kept_prompts(config.data):
        tokenizer = loaded(build.lazy_target(config)).tokenizer
        return [("", tokenizer.encode(text, add_special_tokens=False)) for text in kept]
    conversations = build.read_conversations(config)
    if any(IMAGES_KEY in message for c in conversations for message in c.opening):
        raise SpecdecError(NO_IMAGES)
    check_lengths(conversations, encoder_of(build.lazy_target(config)))
    return [(c.category, c.prompt()) for c in conversations]


def _takes_path(cls: type) -> bool:
    arguments = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    return "path" in arguments or any(a.kind is a.VAR_KEYWORD for a in arguments.values())


def _naming_options(config: Config, folder: Path) -> list[str]:
    """The options that load the trained drafter as it was made, beside the same target."""
    drafter = config.drafter | {"path": str(folder)}
    name, usual = find_drafter(kind := drafter.pop("_target_"))
    target = build.target_options(config)
    return [
        *changed_options("target", target, asdict(TargetConfig())),
        *changed_options("chat", asdict(config.chat), asdict(ChatConfig())),
        f"drafter={name}" if name else f"drafter._target_={kind}",
        *changed_options("drafter", drafter, usual),
    ]
