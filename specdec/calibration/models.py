"""Calibrates a whole model: finds or measures its statistics, and readies it for converting."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import mlx.nn as nn

from specdec.calibration.awq import scale_inputs
from specdec.calibration.recorder import Recorder
from specdec.calibration.text import calibration_prompts, write_answers
from specdec.checkpoints.adapter import Adapter, adapted_digest
from specdec.checkpoints.checkpoint import Checkpoint
from specdec.checkpoints.saved_model import MARK, Record
from specdec.errors import SpecdecError
from specdec.kernels import Kernels
from specdec.store.files import cache_folder
from specdec.store.sources import short_hash
from specdec.target.build import open_target, prompt_encoder
from specdec.weights import Converter
from specdec.weights.statistics import Statistics

log = logging.getLogger(__name__)

PathName = str | os.PathLike[str]
SHIPPED = Path(__file__).with_name("shipped")  # named by a checkpoint's digest
VERSION = 2  # raise it when the text, the scaling or the search changes


class ModelCalibration:
    """One model's calibration. `apply` finds the statistics, or measures them if none are saved."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        adapter: Adapter | None,
        file: PathName | None,
        kernels: Kernels,
    ) -> None:
        self._checkpoint, self._adapter, self._kernels = checkpoint, adapter, kernels
        self._file = file
        self.digest = adapted_digest(checkpoint, adapter)  # any prompts' hash is added below
        self.digest += "" if file is None else f"+{short_hash(self._prompts)}"

    @cached_property
    def _prompts(self) -> list[list[int]]:
        return calibration_prompts(prompt_encoder(self._checkpoint.source), self._file)

    def apply(self, model: nn.Module, converter: Converter) -> None:
        if kept := converter.beyond_calibration(model):
            raise SpecdecError(
                f"{self._checkpoint.name} already has {kept} at that width, so it cannot be "
                "calibrated. Give the unquantised model, or use target.weights=stored."
            )
        if (shipped := SHIPPED / f"{self.digest}.safetensors").exists():
            statistics = Statistics.load(shipped)
        else:
            key = [self.digest, converter.uncalibrated]
            statistics = cached_statistics(key, partial(self.measure, converter.uncalibrated))
        importance = statistics.by_path()
        scale_inputs(model, importance, converter.is_calibrated)
        converter.calibrate(importance, f"{VERSION} {self.digest} {statistics.digest}")

    def measure(self, weights: str) -> Statistics:
        """Runs the model in the uncalibrated format `weights`, so it need not fit in floats."""
        recorder = Recorder(self._kernels)
        converter = Converter(weights, self._kernels.threads)
        target = open_target(self._checkpoint, self._adapter, recorder.kernels, converter)
        recorder.forget()  # the rows with which the generic path tries a model out
        texts = write_answers(target, self._prompts, recorder.settle)
        return recorder.statistics(sum(len(text.tokens) - 1 for text in texts))


def find_calibration(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    converter: Converter,
    file: PathName | None,
    kernels: Kernels,
) -> ModelCalibration | None:
    """None if no format is calibrated, or if `specdec quantize` saved the model in that format."""
    if file is not None and not converter.calibrates:
        raise SpecdecError(
            f"{converter.name} weights use no calibration text. "
            "Set target.weights=q4-calibrated, or leave target.calibration out."
        )
    if not converter.calibrates:
        return None
    is_saved = (file, adapter) == (None, None) and MARK in checkpoint.read_config()
    if is_saved and Record.load(checkpoint.folder).source["weights"] == converter.name:
        return None
    return ModelCalibration(checkpoint, adapter, file, kernels)


def cached_statistics(key: object, measure: Callable[[], Statistics]) -> Statistics:
    file = cache_folder("calibration") / f"{short_hash([VERSION, key])}.safetensors"
    if file.exists():
        try:
            return Statistics.load(file)
        except SpecdecError as error:
            log.warning("%s Calibrating again.", error)
    statistics = measure()
    with suppress(OSError):  # weights/cache.py warns of a cache that cannot be written
        statistics.save(file)
    return statistics
