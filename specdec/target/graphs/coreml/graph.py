"""Runs the package: through Core ML on a Mac, and elsewhere on the evaluator."""

import platform
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import coremltools as ct
import numpy as np

from specdec.errors import SpecdecError, first_line
from specdec.store.files import cache_folder
from specdec.store.hashes import digest_of
from specdec.target.graphs import Inputs, Settings
from specdec.target.graphs.coreml.evaluator import load_functions
from specdec.target.graphs.coreml.program import OUTPUT

PACKAGE = "decoder.mlpackage"
HIDDEN = np.finfo(np.float16).min  # the mask's value for a slot that a row must not see
FIRST_MACOS = 15  # that has states


class Function(Protocol):
    """What we use of coremltools' `CompiledMLModel`."""

    def make_state(self) -> Any: ...

    def predict(self, data: dict[str, np.ndarray], state: Any) -> dict[str, np.ndarray]: ...


def function_name(rows: int) -> str:
    return f"rows_{rows}"


def has_core_ml() -> bool:
    return int(platform.mac_ver()[0].partition(".")[0] or 0) >= FIRST_MACOS


class CoreMLGraph:
    """Pads a pass to the next function's rows, and cuts one that is wider than them all. The
    functions share one state for each sequence."""

    capacity: int | None

    def __init__(self, package: Path, settings: Settings, on_core_ml: bool) -> None:
        try:
            counts, self.capacity = sorted(map(int, settings["rows"])), int(settings["slots"])
            self._widest = max(counts)
            names = list(map(function_name, counts))
            found = _compiled(package, names) if on_core_ml else load_functions(package)
            self._functions = {rows: found[name] for rows, name in zip(counts, names, strict=True)}
        except Exception as error:  # coremltools raises plain ones
            raise SpecdecError(
                f"Cannot load {package} ({type(error).__name__}: {first_line(error)}). "
                "Export it again."
            ) from error
        self._package, self._settings, self._counts = package, settings, counts
        self.is_timed = on_core_ml
        runner = "Core ML" if on_core_ml else "specdec's evaluator, which gives no timings"
        weights = str(settings.get("weights")).replace("stored", "")
        rows = " or ".join(map(str, counts))
        self.name = f"Core ML graph of {rows} rows{weights and f' in {weights}'}, run by {runner}"

    def reference(self) -> "CoreMLGraph | None":
        return CoreMLGraph(self._package, self._settings, False) if self.is_timed else None

    def run(self, state: Any, inputs: Inputs) -> tuple[Any, np.ndarray]:
        widest, results = self._widest, []
        try:
            if state is None:
                state = self._functions[widest].make_state()
            for first in range(0, len(inputs.x), widest):
                part = Inputs._make(field[first : first + widest] for field in inputs)
                rows = next(count for count in self._counts if count >= len(part.x))
                found = self._functions[rows].predict(self._padded(part, rows), state)
                results.append(found[OUTPUT][0, : len(part.x)])
        except (RuntimeError, ValueError) as error:  # Core ML's, and the evaluator's
            raise SpecdecError(
                f"Cannot run {self._package} ({first_line(error)}). Export it again, and if that "
                "does not help, please report it."
            ) from error
        return state, np.concatenate(results)

    def _padded(self, inputs: Inputs, rows: int) -> dict[str, np.ndarray]:
        """A row of padding writes no slot and sees them all, so that its softmax is a number."""
        x, slots, sees, cos, sin = inputs
        assert self.capacity
        mask = np.full((len(x), self.capacity), HIDDEN)
        mask[:, : sees.shape[1]][sees] = 0
        onehot = np.equal.outer(slots, np.arange(self.capacity))
        arrays = {"hidden": x, "cos": np.tile(cos, 2), "sin": np.tile(sin, 2)}
        padded = {
            name: np.pad(array.astype(np.float32), [(0, rows - len(x)), (0, 0)])
            for name, array in (arrays | {"mask": mask, "onehot": onehot}).items()
        }
        return padded | {"hidden": padded["hidden"][None]}


def load(folder: Path, settings: Settings, threads: int) -> CoreMLGraph:
    return CoreMLGraph(folder / PACKAGE, settings, has_core_ml())


def _compiled(package: Path, names: list[str]) -> Mapping[str, Function]:
    """The compiled package is cached, since macOS keeps its own slow preparation by the path."""
    digest = digest_of(sorted(filter(Path.is_file, package.rglob("*"))))
    compiled = cache_folder("coreml") / f"{digest}-{platform.mac_ver()[0]}.mlmodelc"
    if not compiled.exists():
        compiled.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=compiled.parent) as scratch:
            copy = shutil.copytree(package, f"{scratch}/{PACKAGE}")  # the hub's files are links
            made = ct.utils.compile_model(copy, f"{scratch}/{compiled.name}")
            if not compiled.exists():  # another process may have been faster
                Path(made).rename(compiled)
    units = ct.ComputeUnit.CPU_AND_NE
    return {name: ct.models.CompiledMLModel(str(compiled), units, name) for name in names}
