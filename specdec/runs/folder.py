"""The folder of a run, and of other jobs that keep their options in config.yaml."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from specdec.analysis import read_summary
from specdec.analysis.records import load_runs
from specdec.costs import CostTable
from specdec.errors import SpecdecError
from specdec.options.paths import with_short_paths
from specdec.options.saved import UNREADABLE, read_saved_config, with_defaults, write_config
from specdec.store.job import JobFolder
from specdec.store.kinds import (
    CONFIG,
    COSTS,
    MANIFEST,
    MANIFEST_FORMAT,
    RUN,
)


class ConfiguredFolder(JobFolder):
    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self._given = options
        super().__init__(path, with_defaults(self._given))

    def saved_options(self) -> Mapping[str, Any] | None:
        with suppress(*UNREADABLE):
            saved = with_short_paths(read_saved_config(self.path, self.options))
            # A model's commit is an input: work on another is stale, and not another job's.
            saved["target"]["revision"] = self.options["target"]["revision"]
            return saved
        return None

    def save_options(self) -> None:
        """Keeps an existing config.yaml: it has the same options, and may be the user's own."""
        if not (self.path / CONFIG).exists():
            write_config(self.path, self._given)


class RunFolder(ConfiguredFolder):
    """Its inputs are in its manifest."""

    kind = RUN

    def saved_inputs(self) -> dict[str, Any] | None:
        with suppress(SpecdecError):
            return MANIFEST_FORMAT.read(self.path / MANIFEST)
        return None

    def check_results(self) -> None:
        CostTable.load(self.path / COSTS)
        if load_runs(self.path, outputs=False).generations.shared_cores.any():
            raise SpecdecError("It was timed while another job shared its cores.")

    @property
    def is_finished(self) -> bool:
        with suppress(SpecdecError):
            return bool(read_summary(self.path))
        return False
