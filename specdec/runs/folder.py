"""The folder of a run, and of other jobs that keep their options in config.yaml."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from specdec.analysis import read_summary
from specdec.analysis.records import load_runs
from specdec.costs import CostTable
from specdec.errors import SpecdecError
from specdec.options.saved import CONFIG, read_saved_config, with_defaults, write_config
from specdec.store.home import with_short_paths
from specdec.store.job import JobFolder
from specdec.store.kinds import JOURNAL, LEARNED, MANIFEST, RECEIPT, REJECTIONS, RUN_FILES, SERVED


class ConfiguredFolder(JobFolder):
    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self._given = with_short_paths(options)
        super().__init__(path, with_defaults(self._given))

    def saved_options(self) -> Mapping[str, Any] | None:
        with suppress(FileNotFoundError, ValueError, TypeError, RecursionError, yaml.YAMLError):
            return with_short_paths(read_saved_config(self.path))
        return None

    def save_options(self) -> None:
        """Keeps an existing config.yaml: it has the same options, and may be the user's own."""
        if not (self.path / CONFIG).exists():
            write_config(self.path, self._given)


class RunFolder(ConfiguredFolder):
    """Its inputs are in its manifest."""

    holds = "a run"
    files = (*RUN_FILES[:-1], REJECTIONS, RUN_FILES[-1], RECEIPT)
    results = files[1:-1]  # config.yaml is compared by its options
    temporary = (JOURNAL, LEARNED)
    rivals = ("trace.json", "inputs.json", f"*/{SERVED}")

    def saved_inputs(self) -> dict[str, Any] | None:
        with suppress(SpecdecError):
            return MANIFEST.read(self.path / "manifest.json")
        return None

    def check_results(self) -> None:
        CostTable.load(self.path / "costs.json")
        if load_runs(self.path, outputs=False).generations.shared_cores.any():
            raise SpecdecError("It was timed while another job shared its cores.")

    def summary(self) -> dict[str, Any] | None:
        with suppress(SpecdecError):
            return read_summary(self.path)
        return None

    @property
    def is_finished(self) -> bool:
        return self.summary() is not None
