"""What a command is given beside its options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from specdec.cli.arguments import Arguments
from specdec.cli.tracking import Tracker
from specdec.options.schema import Config


@dataclass(frozen=True)
class Job:
    folder: Path
    in_sweep: bool
    tracker: Tracker
    arguments: Arguments
    arms: Sequence[list[str]]  # each one's overrides, under --compare
    compose: Callable[[list[str]], Config]  # the config that other overrides would have given

    def skips_finished(self, config: Config) -> bool:
        return self.in_sweep if config.skip_finished is None else config.skip_finished
