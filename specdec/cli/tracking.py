"""Logs a job to Weights & Biases, if that was asked for. No fault here can fail the job."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specdec.errors import first_line
from specdec.options.config import saved_options
from specdec.options.saved import replay_options
from specdec.options.schema import Config
from specdec.store.files import keep_out_of_git, write_json
from specdec.store.kinds import RECEIPT, REJECTIONS, RUN, SUMMARY, TRAINING_RECORD

log = logging.getLogger(__name__)

# Left to itself, wandb also sends the host's name, paths, the git remote, code and packages.
PRIVATE: dict[str, Any] = {
    **dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info"], True),
    **dict.fromkeys(["disable_git", "disable_code", "disable_job_creation"], True),
    **dict.fromkeys(["save_code", "x_save_requirements"], False),
    **dict.fromkeys(["host", "program", "docker"], ""),
}


class Tracker:
    """Logs nothing."""

    def log(self, step: int, values: dict[str, float]) -> None:
        """Adds a point to each value's curve."""

    def publish(self, folder: Path, skipped: bool = False) -> None:
        """Uploads a finished job's records. A skipped job's go only if they were never uploaded."""

    def close(self, failed: bool) -> None:
        """Ends the run."""


@contextmanager
def tracking(config: Config, command: str, folder: Path, home: Path) -> Iterator[Tracker]:
    """`home` is the sweep's folder, or else the job's own."""
    asked = config.logger == "wandb"
    tracker, failed = WandbTracker(config, command, folder, home) if asked else Tracker(), True
    try:
        yield tracker
        failed = False
    finally:
        tracker.close(failed)


class WandbTracker(Tracker):
    """Starts its run on first use, so that the client is not running while a job is timed."""

    def __init__(self, config: Config, command: str, folder: Path, home: Path) -> None:
        self._config, self._command, self._folder, self._home = config, command, folder, home
        self._run: Any = None
        self._broken, self._published = False, list[Path]()

    def log(self, step: int, values: dict[str, float]) -> None:
        self._try(lambda run: run.log(values, step=step))

    def publish(self, folder: Path, skipped: bool = False) -> None:
        if not (skipped and (folder / RECEIPT).exists()):
            self._try(lambda run: self._publish(run, folder))

    def close(self, failed: bool) -> None:
        if failed:
            self._try(lambda run: run.summary.update({"failed": True}))
        if self._run is not None:
            was_broken, self._broken = self._broken, False
            self._try(lambda run: run.finish(exit_code=int(failed)))
            if not was_broken:
                self._try(self._write_receipts)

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
        place = Path(os.environ.get("WANDB_DIR") or home)
        place.mkdir(parents=True, exist_ok=True)
        sweep = f"{home.name}-{hashlib.sha256(os.fsencode(home)).hexdigest()[:6]}"
        run = wandb.init(
            project=given.project or settings.project or "specdec",
            entity=given.entity,
            group=given.group or os.environ.get("WANDB_RUN_GROUP") or sweep,
            name=os.path.relpath(self._folder, home.parent),
            id=os.urandom(6).hex(),  # its own, even if WANDB_RUN_ID is set
            job_type=self._command,
            config=self._options(),
            mode=mode,
            dir=place,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, **PRIVATE),
        )
        if (place / "wandb").is_dir():
            keep_out_of_git(place / "wandb")
        if mode == "offline":
            log.info("Logging offline. Upload it with: wandb sync %s", Path(run.dir).parent)
        elif mode == "online":
            log.info("Logging to %s", run.url)
        return run

    def _options(self) -> dict[str, Any]:
        options = saved_options(self._config, training=self._command == "train")
        return replay_options(options) if self._command == "replay" else options

    def _publish(self, run: Any, folder: Path) -> None:
        import wandb

        from specdec.analysis import read_summary  # which loads pandas

        part = "" if folder == self._folder else folder.name  # a drafter under `also`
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
        for name in sorted({*RUN.files, TRAINING_RECORD} - {REJECTIONS, RECEIPT}):
            if (folder / name).exists():
                artifact.add_file(str(folder / name))
        run.log_artifact(artifact)
        if not run.disabled:
            self._published.append(folder)
