"""What a command is given beside its options."""

from dataclasses import dataclass
from pathlib import Path

from specdec.cli.tracking import Tracker


@dataclass(frozen=True)
class Job:
    folder: Path
    in_sweep: bool
    tracker: Tracker
