"""`specdec train`: distils a drafter from the target's answers to some prompts."""

import logging
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from specdec.chat.images import IMAGES_KEY
from specdec.cli import build
from specdec.cli.arguments import drafter_name
from specdec.cli.classes import make
from specdec.cli.config import Config, saved_options
from specdec.cli.job import Job
from specdec.errors import SpecdecError
from specdec.learned import Loss
from specdec.options.saved import write_config
from specdec.runs import check_lengths
from specdec.target import prompt_encoder
from specdec.training.answers import NO_IMAGES
from specdec.training.group import Group
from specdec.training.options import TrainingOptions
from specdec.training.trainer import Run, check_trainable

log = logging.getLogger(__name__)

READS = (
    *("target", "drafter", "data", "train", "batch_size"),
    *("logger", "wandb", *build.REQUEST_OPTIONS),
)
ANSWER_BATCH = 32  # unless batch_size is given


def main(config: Config, job: Job) -> None:
    folder = job.folder
    drafter = check_trainable(build.build_drafter(config.drafter), folder)
    if unknown := config.train.keys() - {field.name for field in fields(TrainingOptions)}:
        raise SpecdecError(f"Unknown option 'train.{min(unknown)}'. See docs/training.md.")
    options, data = TrainingOptions(**_with_loss(config.train)), config.data
    if Group().size > 1 and config.output_dir is None:
        raise SpecdecError("Under mlx.launch, the processes need one folder. Give output_dir=.")
    request = build.build_request(config)
    if (data.path or data.name) is None or config.prompt is not None:
        raise SpecdecError("Training needs a file of prompts. Give data.path=FILE, and no prompt=.")
    conversations = build.read_conversations(config)
    if any(IMAGES_KEY in message for c in conversations for message in c.opening):
        raise SpecdecError(NO_IMAGES)
    check_lengths(conversations, prompt_encoder(config.target.path))

    prompts = [(c.category, c.prompt()) for c in conversations]
    run = Run(drafter, build.build_target(config), prompts, folder, request, options)
    batch_size = config.batch_size if config.batch_size > 1 else ANSWER_BATCH
    if not run.group.leads:
        logging.getLogger("specdec").setLevel(logging.WARNING)
        with run.holding_folder():
            run.finish(batch_size)
        return
    with run.holding_folder():
        if not run.report.finished:
            write_config(folder, saved_options(config, training=True))
            place = shlex.quote(str(folder))
            resume = f"specdec train {place}/config.yaml output_dir={place}"
            log.info("If this stops, resume it with: %s", resume)
        report = run.finish(batch_size, job.tracker.log)
    job.tracker.publish(folder)

    rate = report.anchors / max(report.seconds, 1e-9)
    print(
        f"\nTrained {drafter.recipe_name} ({report.parameters:,} parameters) on "
        f"{report.data['answer_tokens']:,} tokens of answers: {report.steps:,} steps in "
        f"{report.seconds:,.0f} s, or {rate:,.0f} tokens a second."
    )
    for last in report.evaluations[-1:]:
        parts = ", ".join(f"{name} {own:.2f}" for name, own in last["by_category"].items() if name)
        print(
            f"Held-out tokens a round at width {options.width}: {last['tokens_per_round']:.2f}"
            + (f" ({parts})" if parts else "")
        )
    print(f"\nTime it with: specdec run {shlex.join(_naming_options(config, folder))}")


def _with_loss(options: dict[str, Any]) -> dict[str, Any]:
    """A loss of the user's own is made from its `_target_`."""
    if isinstance(node := options.get("loss"), dict) and "_target_" in node:
        return options | {"loss": make(node, Loss)}  # type: ignore[type-abstract]
    return options


def _naming_options(config: Config, folder: Path) -> list[str]:
    """The options that load the trained drafter beside its target."""
    target, kind = config.target, config.drafter["_target_"]
    words = [f"target.path={target.path}", f"target.weights={target.weights}"]
    files = {"adapter": target.adapter, "calibration": target.calibration}
    words += [f"target.{name}={path}" for name, path in files.items() if path]
    if name := drafter_name(kind):
        reads = config.drafter.get("prompt_tokens")
        words += [f"drafter={name}", f"drafter.path={folder}"]
        return words + [f"drafter.prompt_tokens={reads}"] * bool(reads)
    return [*words, "drafter=none", f"drafter._target_={kind}", f"+drafter.path={folder}"]
