"""Finds a small model, and any update that adapts it to its target."""

import json
import os
from pathlib import Path
from typing import Any

from specdec import Target, load_target
from specdec.learned import Loader, Stored, is_made_for

ARCHITECTURE = "SpecdecAdaptedModel"


class ModelLoader(Loader):
    """Here `path` may also name a plain model, which has no drafter's checkpoint."""

    def __init__(self, *arguments: Any, given: Target | None, adapted: bool) -> None:
        super().__init__(*arguments)
        self.given, self._adapted = given, adapted
        self.update: Path | None = None  # the shipped update in use, if any

    def set_path(self, path: str | os.PathLike[str]) -> None:
        super().set_path(path)
        self.given = None

    def open(self, target: Target, drafter_name: str) -> Stored:
        """The update to the model, which for a plain one has no tensors."""
        self.update = self._shipped_update(target)
        if self.given is None and (self.update or self.has_architecture(ARCHITECTURE)):
            return self.read(self.update or str(self.path))
        return Stored(drafter_name, {}, {})

    def load_model(self, path: Any, target: Target, adapter: Any = None) -> Target:
        kernels = target.kernels.name.removesuffix("+exact")  # a draft need not be exact
        threads = target.kernels.threads
        return load_target(
            path, weights=self.weights, kernels=kernels, threads=threads, adapter=adapter
        )

    def check_untrained(self, output_dir: Path) -> None:
        """Training uses the path, as the model to adapt."""

    def _shipped_update(self, target: Target) -> Path | None:
        if self._adapted and self.given is None:
            for folder in self.layout.shipped:
                config = json.loads((folder / "config.json").read_bytes())
                if config["base_model"] == self.path and is_made_for(config, target):
                    return folder
        return None
