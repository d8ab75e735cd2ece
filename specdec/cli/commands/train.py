"""`specdec train`: distils a drafter from the target's answers to some prompts."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from specdec.chat.images import IMAGES_KEY
from specdec.cli import build
from specdec.cli.arguments import drafter_name
from specdec.cli.classes import make
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.learned import Loss
from specdec.options.saved import write_config
from specdec.options.schema import Config
from specdec.runs.arms import request_of
from specdec.runs.compare import check_lengths
from specdec.runs.inputs import loaded, model_source, pinned_options
from specdec.target import prompt_encoder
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
    if (data.path or data.name) is None or config.prompt is not None:
        raise SpecdecError("Training needs a file of prompts. Give data.path=FILE, and no prompt=.")
    conversations = build.read_conversations(config)
    if any(IMAGES_KEY in message for c in conversations for message in c.opening):
        raise SpecdecError(NO_IMAGES)
    check_lengths(conversations, prompt_encoder(model_source(config.target)))

    prompts = [(c.category, c.prompt()) for c in conversations]
    trainer = Trainer(drafter, loaded(build.lazy_target(config)), prompts, folder, request, options)
    if not trainer.group.leads:
        logging.getLogger("specdec").setLevel(logging.WARNING)
        with trainer.holding_folder():
            trainer.finish(config.batch_size)
        return
    with trainer.holding_folder():
        if not trainer.record.finished:
            write_config(folder, pinned_options(config, training=True))
            place = shlex.quote(str(folder))
            resume = f"specdec train {place}/config.yaml output_dir={place}"
            log.info("If this stops, resume it with: %s", resume)
        record = trainer.finish(config.batch_size, job.tracker.log)
    job.tracker.publish(folder)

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
    print(f"\nTime it with: specdec run {shlex.join(_naming_options(config, folder))}")


def _naming_options(config: Config, folder: Path) -> list[str]:
    """The options that load the trained drafter beside its target."""
    target, kind = config.target, config.drafter["_target_"]
    words = [f"target.path={target.path}", f"target.weights={target.weights}"]
    files = {"adapter": target.adapter, "calibration": target.calibration}
    words += [f"target.{name}={path}" for name, path in files.items() if path]
    if name := drafter_name(kind):
        reads = config.drafter.get("prompt_tokens")
        words += [f"drafter={name}", f"drafter.path={folder}"]
        return [*words, f"drafter.prompt_tokens={reads}"] if reads else words
    return [*words, f"drafter._target_={kind}", f"+drafter.path={folder}"]
