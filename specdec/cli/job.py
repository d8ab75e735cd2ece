"""What a command is given beside its options."""

from dataclasses import dataclass
from pathlib import Path

from specdec.cli.config import Config
from specdec.cli.tracking import Tracker


@dataclass(frozen=True)
class Job:
    folder: Path
    in_sweep: bool
    tracker: Tracker

    def skips_finished(self, config: Config) -> bool:
        return self.in_sweep if config.skip_finished is None else config.skip_finished
