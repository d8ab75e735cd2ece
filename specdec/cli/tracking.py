"""Logs a job to Weights & Biases, if that was asked for. No fault here can fail the job."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from specdec.errors import first_line
from specdec.options.config import saved_options
from specdec.options.option import MISSING
from specdec.options.saved import config_text, read_saved_config, replay_options
from specdec.options.schema import Config
from specdec.store.files import keep_out_of_git, write_json, write_text
from specdec.store.home import without_home
from specdec.store.kinds import (
    CONFIG,
    COSTS,
    GENERATIONS,
    MANIFEST,
    RECEIPT,
    ROUNDS,
    SUMMARY,
    TRAINING_RECORD,
)

log = logging.getLogger(__name__)

# Left to itself, wandb also sends the host's name, paths, the git remote, code and packages.
PRIVATE: dict[str, Any] = {
    **dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info"], True),
    **dict.fromkeys(["disable_git", "disable_code", "disable_job_creation"], True),
    **dict.fromkeys(["save_code", "x_save_requirements"], False),
    **dict.fromkeys(["host", "program", "docker"], ""),
}

UPLOADED = (MANIFEST, COSTS, GENERATIONS, ROUNDS, SUMMARY, TRAINING_RECORD)  # none has a prompt


class Tracker:
    """Logs nothing."""

    def log(self, step: int, values: dict[str, float]) -> None:
        """Adds a point to each value's curve."""

    def publish(self, folder: Path, skipped: bool = False) -> None:
        """Uploads a finished job's records. A skipped job's go only if they were never uploaded."""

    def close(self, failed: bool) -> None:
        """Ends the run."""


@contextmanager
def tracking(
    config: Config, command: str, folder: Path, home: Path, varied: Sequence[str]
) -> Iterator[Tracker]:
    """`home` is the sweep's folder, or else the job's own. `varied` has the overrides that tell
    this job from the sweep's others."""
    tracker, failed = Tracker(), True
    if config.logger == "wandb":
        name = _run_name(config.name, varied) or os.path.relpath(folder, home.absolute().parent)
        tracker = WandbTracker(config, command, folder, home, name)
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)


def _run_name(name: str | None, varied: Sequence[str]) -> str:
    overrides = " ".join(word for word in varied if not word.startswith("name="))
    return ", ".join(filter(None, [name, without_home(overrides)]))


class WandbTracker(Tracker):
    """Starts its run on first use, so that the client is not running while a job is timed.

    A run's id is kept until its job has been logged whole, so that a resumed job continues it.
    """

    def __init__(self, config: Config, command: str, folder: Path, home: Path, name: str) -> None:
        self._config, self._command, self._folder, self._home = config, command, folder, home
        self._name, self._place = name, Path(os.environ.get("WANDB_DIR") or home).absolute()
        self._run: Any = None
        self._broken, self._published = False, list[Path]()

    def log(self, step: int, values: dict[str, float]) -> None:
        self._try(lambda run: run.log(values, step=step))

    def publish(self, folder: Path, skipped: bool = False) -> None:
        if not (skipped and (folder / RECEIPT).exists()):
            self._try(lambda run: self._publish(run, folder))

    def close(self, failed: bool) -> None:
        if failed or self._run is not None:
            self._try(lambda run: run.summary.update({"failed": failed}))
        if self._run is not None:
            was_broken, self._broken = self._broken, False
            self._try(lambda run: run.finish(exit_code=int(failed)))
            if not was_broken:
                self._try(self._write_receipts)
                if not failed:
                    self._try(lambda run: self._id_file.unlink(missing_ok=True))

    def _write_receipts(self, run: Any) -> None:
        for folder in self._published:
            write_json(folder / RECEIPT, {"id": run.id})

    def _try(self, action: Callable[[Any], object]) -> None:
        if self._broken:
            return
        try:
            self._run = self._run or self._start()
            action(self._run)
        except Exception as error:
            self._broken = True
            log.warning("wandb failed (%s). The local records are unharmed.", first_line(error))

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        given, home = self._config.wandb, self._home.absolute()
        settings = wandb.setup().settings  # from the environment, `wandb login` and `wandb offline`
        mode: Any = given.mode or os.environ.get("WANDB_MODE")
        mode = mode or (settings.mode if wandb.login(prompt=False, verify=False) else "offline")
        self._place.mkdir(parents=True, exist_ok=True)
        id = os.urandom(6).hex()  # its own, even if WANDB_RUN_ID is set
        with suppress(FileNotFoundError):
            id = self._id_file.read_text()
            if mode != "disabled":
                self._id_file.unlink()  # if wandb refuses the id, the next attempt takes a new one
        sweep = f"{home.name}-{hashlib.sha256(os.fsencode(home)).hexdigest()[:6]}"
        run = wandb.init(
            project=given.project or settings.project or "specdec",
            entity=given.entity,
            group=given.group or os.environ.get("WANDB_RUN_GROUP") or sweep,
            name=self._name,
            id=id,
            resume="allow" if mode == "online" else None,  # `wandb sync` joins offline parts by id
            job_type=self._command,
            config=self._options() | self._chosen_drafter(),
            mode=mode,
            dir=self._place,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, **PRIVATE),
        )
        if mode != "disabled":
            keep_out_of_git(self._id_file.parent)
            write_text(self._id_file, id)
        if mode == "offline":
            log.info("Logging offline. Upload it with: wandb sync %s", Path(run.dir).parent)
        elif mode == "online":
            log.info("Logging to %s", run.url)
        return run

    @cached_property
    def _id_file(self) -> Path:
        """It is not among the job's files, since a job may fail before it has claimed a folder."""
        job = [self._command, os.path.relpath(self._folder, self._place), self._options()]
        digest = hashlib.sha256(json.dumps(job, default=str).encode()).hexdigest()
        return self._place / "wandb" / f"unfinished-{digest[:16]}"

    def _options(self) -> dict[str, Any]:
        options = saved_options(self._config, training=self._command == "train")
        return _without_prompt(replay_options(options) if self._command == "replay" else options)

    def _chosen_drafter(self) -> dict[str, Any]:
        """What `drafter=auto` took, by the records of the job or of its first arm."""
        if not self._config.drafter.get("auto"):
            return {}
        recorded = [f for f in (self._folder, self._folder / "0") if (f / CONFIG).exists()]
        return {"drafter": read_saved_config(recorded[0])["drafter"] if recorded else "auto"}

    def _publish(self, run: Any, folder: Path) -> None:
        import wandb

        from specdec.analysis import read_summary  # it loads pandas

        part = "-".join(folder.relative_to(self._folder).parts)  # an arm, or empty for the job
        if (folder / SUMMARY).exists():
            summary = read_summary(folder)
            positions = summary.pop("acceptance_by_position", [])
            summary["speedup_low"], summary["speedup_high"] = (
                summary.get("speedup_ci") or [None] * 2
            )
            columns = ["position", "rounds", "acceptance"]
            rows = [[row[name] for name in columns] for row in positions]
            summary["acceptance_by_position"] = wandb.Table(columns=list(columns), data=rows)
            run.log({f"{part}/{k}".lstrip("/"): v for k, v in summary.items() if v is not None})
        artifact = wandb.Artifact(f"{run.id}-{part or 'records'}", type="records")
        if self._options().get("prompt"):
            with artifact.new_file(CONFIG, encoding="utf-8") as file:
                file.write(config_text(_without_prompt(read_saved_config(folder))))
        elif (folder / CONFIG).exists():
            artifact.add_file(str(folder / CONFIG))
        for name in UPLOADED:
            if (folder / name).exists():
                artifact.add_file(str(folder / name))
        run.log_artifact(artifact)
        if not run.disabled:
            self._published.append(folder)


def _without_prompt(options: dict[str, Any]) -> dict[str, Any]:
    """A rerun from these options asks for the prompt again."""
    return options | {"prompt": MISSING} if options.get("prompt") else options
