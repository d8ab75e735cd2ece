"""The folder of a run, and of other jobs that keep their options in config.yaml."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from specdec.errors import SpecdecError
from specdec.job_folder import JobFolder
from specdec.run_files import JOURNAL, LEARNED, MANIFEST, RECEIPT, RUN_FILES, SUMMARY
from specdec.saved_config import read_saved_config, with_defaults, write_config


class ConfiguredFolder(JobFolder):
    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        super().__init__(path, with_defaults(options))
        self._given = options

    def saved_options(self) -> Mapping[str, Any] | None:
        with suppress(FileNotFoundError, ValueError, TypeError, RecursionError, yaml.YAMLError):
            return read_saved_config(self.path)
        return None

    def save_options(self) -> None:
        write_config(self.path, self._given)


class RunFolder(ConfiguredFolder):
    """Its inputs are in its manifest."""

    holds = "a run"
    files = (*RUN_FILES, RECEIPT)
    temporary = (JOURNAL, LEARNED)
    rivals = ("trace.json", "inputs.json")

    def saved_inputs(self) -> dict[str, Any] | None:
        with suppress(SpecdecError):
            return MANIFEST.read(self.path / "manifest.json")
        return None

    def summary(self) -> dict[str, Any] | None:
        with suppress(SpecdecError):
            return SUMMARY.versioned(SUMMARY.read(self.path / "summary.json"))
        return None

    @property
    def is_finished(self) -> bool:
        return self.summary() is not None
