"""Runs a command's jobs under Hydra, and reports each error in one line."""

import gc
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

import specdec.configs  # noqa: F401  (it stores the usual defaults, so it must come first)
from specdec.cli.arguments import (
    HYDRA_SETTINGS,
    Arguments,
    settle_auto,
    split_arguments,
    split_arms,
)
from specdec.cli.classes import check_named_classes, drop_inherited
from specdec.cli.config_files import files_as_data
from specdec.cli.default_folder import RESUMABLE, default_folder
from specdec.cli.job import Job
from specdec.cli.messages import describe, fail
from specdec.cli.sweep_check import BadSweep
from specdec.cli.sweep_record import keeping_sweep_record
from specdec.cli.terminal import VisibleFormatter, guarded_output, visible
from specdec.cli.tracking import tracking
from specdec.errors import SpecdecError, first_line
from specdec.options.config import read_config, store_defaults
from specdec.options.schema import FIELDS, LOADING, Config, is_read_by
from specdec.store.files import check_is_folder

log = logging.getLogger(__name__)


def run_command(command: str, words: list[str]) -> int:
    """The exit status. Bad input becomes one line, and a bug keeps its traceback."""
    _set_up_logging()
    try:
        arguments = split_arguments(words)
        arms = split_arms(command, arguments) if arguments.compares else []
        with guarded_output(), default_folder(command, words, arguments) as folder:
            _run_under_hydra(Task(command, arguments, folder, arms))
    except KeyboardInterrupt:
        advice = " The same command resumes it." if command in RESUMABLE else ""
        return fail(f"Interrupted.{advice}", status=130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := describe(error, command)) is None:
            raise
        return fail(message)
    return 0


@dataclass
class Task:
    """What Hydra calls for each job. It keeps errors from Hydra, which would add lines to them."""

    command: str
    arguments: Arguments
    default_folder: Path
    arms: list[list[str]]
    pid: int = field(default_factory=os.getpid)  # a launcher runs its jobs in other processes
    error: Exception | None = None  # a lone job's
    failed: list[int] = field(default_factory=list)  # the numbers of a sweep's failed jobs
    warned: bool = False

    def __call__(self, composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            with guarded_output():  # again, for a launcher's process
                return self._run_in_sweep(composed)
        try:
            self._run(composed, None, [])
        except Exception as error:
            self.error = error

    def _run_in_sweep(self, composed: DictConfig) -> None:
        settings, is_away = HydraConfig.get(), os.getpid() != self.pid
        if is_away:
            _set_up_logging()
        varied = [
            w.lstrip("+") for w in settings.overrides.task if w not in self.arguments.overrides
        ]
        print(f"\nJob {settings.job.num}: {' '.join(varied)}", flush=True)
        try:
            self._run(composed, Path(settings.runtime.output_dir), varied)
        except Exception as error:  # even a bug must not stop the other jobs
            if (message := describe(error, self.command)) is None:
                print(visible(traceback.format_exc()), end="", file=sys.stderr)
                message = f"{type(error).__name__}: {first_line(error)}"
            fail(message)
            self.failed.append(settings.job.num)
            if is_away:
                raise SpecdecError(
                    f"The first job to fail was {self.failed[0]}: {message}"
                ) from None

    def _run(self, composed: DictConfig, sweep_job: Path | None, varied: list[str]) -> None:
        config = self._read(composed)
        home = Path(config.output_dir or self.default_folder)
        check_is_folder(folder := sweep_job or home)
        with tracking(config, self.command, folder, home, varied) as tracker:
            # Imported late, so that bad options are refused before MLX has to load.
            module = importlib.import_module(f"specdec.cli.commands.{self.command}")
            _resume_collector()
            in_sweep = sweep_job is not None
            job = Job(folder, in_sweep, tracker, self.arguments, self.arms, self._compose)
            with _sharing_tokenizers(self.command):
                module.main(config, job)
        self._warn_of_unread()

    def _compose(self, overrides: list[str]) -> Config:
        return self._read(hydra.compose(HydraConfig.get().job.config_name, overrides))

    def _read(self, composed: DictConfig) -> Config:
        config = read_config(composed, self.command)
        if self.arguments.prompt is not None:
            config.prompt = self.arguments.prompt
        typed = set(self.arguments.names)
        if typed & {"target", "target.path"} and "target.revision" not in typed:
            config.target.revision = None  # a config file's is of its own model
        settle_auto(config, self.command, self.arguments)
        self._check_what_it_calls(config)
        drop_inherited(config, self.arguments.names)
        return config

    def _check_what_it_calls(self, config: Config) -> None:
        arguments = self.arguments
        nodes = [
            attrgetter(name)(config) for name, found in FIELDS.items() if found.kind == "class"
        ]
        check_named_classes(nodes, arguments.overrides)
        is_from_file = arguments.has_config_file and "logger" not in arguments.names
        if config.logger == "wandb" and is_from_file:
            raise SpecdecError(
                "The config file would upload the results. Confirm that with logger=wandb, "
                "or give logger=none."
            )
        for name, found in FIELDS.items():
            if found.typed_only and attrgetter(name)(config) and name not in arguments.names:
                raise SpecdecError(f"A config file cannot set {name}. Type it yourself.")

    def _warn_of_unread(self) -> None:
        """After the job, so that the line stays in view and an error is the only line."""
        unread = [name for name in self.arguments.names if not is_read_by(name, self.command)]
        if unread and not self.warned:
            names = ", ".join(dict.fromkeys(unread))
            log.warning(
                "`specdec %s` does not read %s, so that had no effect.", self.command, names
            )
            self.warned = True


def _run_under_hydra(task: Task) -> None:
    def job(composed: DictConfig) -> None:  # Hydra looks for a function's module
        task(composed)

    default, arguments, argv = str(task.default_folder), task.arguments, sys.argv
    overrides = task.arms[0] if task.arms else arguments.overrides
    sys.argv = [f"specdec {task.command}", *arguments.flags, *HYDRA_SETTINGS, *overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, not print them
    store_defaults(task.command)
    try:
        with keeping_sweep_record(default) as resolve:
            OmegaConf.register_new_resolver("output_folder", resolve, replace=True)
            _call_hydra(job)
            if task.error:
                raise task.error
            if task.failed:
                jobs = ", ".join(map(str, task.failed))
                raise SpecdecError(f"These jobs failed, for the reasons above: {jobs}.")
    finally:
        sys.argv = argv
        store_defaults()


def _call_hydra(job: Callable[[DictConfig], None]) -> None:
    try:
        with files_as_data():
            hydra.main("pkg://specdec.configs", "config", version_base="1.3")(job)()
    except BadSweep as error:
        raise SpecdecError(str(error)) from None
    except RecursionError:  # Hydra raised it, since `Task` catches a job's errors
        raise SpecdecError(
            "The options are nested too deeply, or a config includes itself. Flatten them."
        ) from None


def _resume_collector() -> None:
    """`main` pauses it for the imports. What they made stays, so it need never be walked."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _sharing_tokenizers(command: str) -> AbstractContextManager[None]:
    if command not in LOADING:  # the others need not import mlx-lm
        return nullcontext()
    from specdec.checkpoints.checkpoint import sharing_tokenizers

    return sharing_tokenizers()


def _set_up_logging() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    root = logging.getLogger("specdec")
    root.handlers, root.propagate = [logging.StreamHandler()], False
    root.handlers[0].setFormatter(VisibleFormatter())
    root.setLevel(logging.INFO)
