"""A drafter with weights, which can be loaded and perhaps trained."""

import os
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import mlx.core as mx

from specdec.calibration import cached_statistics, measure_drafter
from specdec.errors import SpecdecError
from specdec.kernels import Kernels
from specdec.learned.batch import Batch
from specdec.learned.loading import StoredWeights
from specdec.learned.stored import Stored, read_json, read_stored, read_vocabulary, stamp_fits
from specdec.learned.weights import Weights
from specdec.sources import short_hash
from specdec.speculation import Drafter
from specdec.target import Target
from specdec.weights import Converter

PathName = str | os.PathLike[str]
Model = TypeVar("Model")  # what `build` returns


class LearnedDrafter(Drafter, Generic[Model]):
    """Write `build`, and `loss` to make it trainable. `attach` leaves the result in `self.model`.

    Args:
        path: a hub name, a folder or a safetensors file.
        weights: `stored`, or a format to convert to on load, as for a target.
        draft_vocab: a file to use in place of the drafter's own draft_vocab.json.
    """

    tensor_files: tuple[str, ...] = ("model.safetensors",)  # looked for first; training writes [0]
    tensor_prefix = ""  # set if its tensors can lie among a whole model's
    shipped: tuple[Path, ...] = ()  # trained folders, of which one that fits serves as `path`
    model: Model  # once attached
    checkpoint_digest = ""  # likewise

    def __init__(
        self,
        path: PathName | None = None,
        weights: str = "stored",
        draft_vocab: PathName | None = None,
    ) -> None:
        self.path, self.weights, self._converter = path, weights, Converter(weights)
        self.vocabulary = (
            None if draft_vocab is None else read_vocabulary(Path(draft_vocab).expanduser())
        )
        self._target: Target | None = None
        self._key = ""

    @abstractmethod
    def build(self, weights: Weights) -> Model:
        """The model, made from the tensors that it asks `weights` for. It may set `self.taps`.

        Training calls this at every step, with kernels that have gradients.
        """

    def new_config(self, target: Target) -> dict[str, Any]:
        """The config.json of a drafter that is about to be trained."""
        return {}

    def starting_values(self, weights: Weights) -> dict[str, mx.array | float]:
        """By name, the tensors that training should not start at their defaults."""
        return {}

    def loss(self, model: Model, batch: Batch) -> mx.array:
        """A scalar for training to lower."""
        raise NotImplementedError

    @property
    def cost_key(self) -> str:
        return f"{self.name}, {self._key}"

    def attach(self, target: Target) -> None:
        if self._target is not target:
            path = self._default_path(target) if self.path is None else self.path
            self.attach_stored(read_stored(path, self.tensor_files, self.tensor_prefix), target)

    def set_path(self, path: PathName) -> None:
        """Makes the next `attach` read this checkpoint, even if it is the same path as before."""
        self.path, self._target = path, None

    def attach_stored(self, stored: Stored, target: Target) -> None:
        """As `attach`, with tensors that are in memory: read from `path`, or under training."""
        stored = replace(stored, vocabulary=self.vocabulary or stored.vocabulary)
        self._target, digest = None, short_hash([stored.digest, stored.vocabulary])
        if self._converter.calibrates:
            self._calibrate(stored, target, digest)
        self._build(stored, target, self._converter, target.kernels)
        self.expanded = self._converter.coded and not target.kernels.native
        self.checkpoint_digest = digest
        tokens = len(stored.vocabulary) if stored.vocabulary else "all"
        self._target, self._key = target, f"{self.weights}, {tokens} ids, {stored.revision}"

    def _build(
        self, stored: Stored, target: Target, converter: Converter, kernels: Kernels
    ) -> None:
        self.model = self.build(weights := StoredWeights(stored, target, converter, kernels))
        weights.check_all_used()
        target.check_taps(self.taps)

    def _calibrate(self, stored: Stored, target: Target, digest: str) -> None:
        def build_on(kernels: Kernels) -> None:
            self._build(stored, target, Converter(self._converter.uncalibrated), kernels)

        key = [digest, type(self).__qualname__, self.weights, target.digest, target.weights]
        statistics = cached_statistics(key, lambda: measure_drafter(self, target, build_on))
        self._converter.calibrate(statistics.by_path(), f"{key} {statistics.digest}")

    def _default_path(self, target: Target) -> PathName:
        for folder in self.shipped:
            if stamp_fits(read_json(folder / "config.json"), target):
                return folder
        if self.tensor_prefix:
            return target.name
        raise SpecdecError(
            f"No {self.name} drafter ships for {target.name}. "
            "Set drafter.path, or make one with `specdec train`."
        )
