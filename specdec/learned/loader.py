"""Finds and opens the checkpoint of a learned drafter."""

import os
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from specdec.calibration import cached_statistics, measure_drafter
from specdec.errors import SpecdecError, check_integer
from specdec.kernels import Kernels
from specdec.learned.loading import StoredWeights
from specdec.learned.stored import (
    MAX_TEXT_VOCAB,
    TEXT_VOCAB,
    Stored,
    is_made_for,
    read_architectures,
    read_json,
    read_stored,
    read_vocabulary,
)
from specdec.learned.weights import Weights
from specdec.speculation import Drafter
from specdec.target import Target
from specdec.weights import Converter

PathName = str | os.PathLike[str]


class CheckpointLayout:
    """Where a kind of drafter keeps its tensors. One with published checkpoints sets these."""

    tensor_files: tuple[str, ...] = ("model.safetensors",)  # training writes the first
    tensor_prefix = ""  # set if its tensors can lie among a whole model's
    other_names: ClassVar[Mapping[str, str]] = {}  # {a pattern in published names: ours for it}
    shipped: tuple[Path, ...] = ()  # trained folders, of which one that fits serves as `path`


class Loader:
    """Takes the arguments of `LearnedDrafter`, after the drafter's class."""

    def __init__(
        self,
        layout: type[CheckpointLayout],
        path: PathName | None,
        weights: str,
        draft_vocab: PathName | int | None,
        text_vocab: int | None,
    ) -> None:
        self.layout, self.path, self.weights, self.text_vocab = layout, path, weights, text_vocab
        self.converter = Converter(weights)
        self._vocabulary: list[int] | None = None
        self._first_ids = 0
        self._target: weakref.ref[Target] | None = None
        if text_vocab is not None:
            check_integer("drafter.text_vocab", text_vocab, 0, MAX_TEXT_VOCAB)
        if str(draft_vocab).lstrip("-").isdecimal() and not os.path.exists(str(draft_vocab)):
            self._first_ids = int(str(draft_vocab))
            check_integer("drafter.draft_vocab", self._first_ids, 1)
            self.text_vocab = TEXT_VOCAB if text_vocab is None else text_vocab
        elif draft_vocab is not None:
            self._vocabulary, listed = read_vocabulary(Path(str(draft_vocab)).expanduser())
            self.text_vocab = listed if text_vocab is None else text_vocab

    def is_loaded_for(self, target: Target) -> bool:
        return self._target is not None and self._target() is target

    def note_loaded(self, target: Target) -> None:
        self._target = weakref.ref(target)

    def set_path(self, path: PathName) -> None:
        """Makes the next `attach` read this checkpoint, even if it is the same path as before."""
        self.path = path
        self.forget_target()

    def forget_target(self) -> None:
        self._target = None

    def open(self, target: Target, drafter_name: str) -> Stored:
        """The checkpoint at `path`, or else one that ships for the target, or else the target's."""
        if self.path is not None:
            return self.read(self.path)
        for folder in self.layout.shipped:
            if is_made_for(read_json(folder / "config.json"), target):
                return self.read(folder)
        if self.layout.tensor_prefix:
            return self.read(target.source)
        raise SpecdecError(
            f"No {drafter_name} drafter ships for {target.name}. "
            "Set drafter.path, or make one with `specdec train`."
        )

    def read(self, path: PathName) -> Stored:
        stored = read_stored(self._find(path), self.layout.tensor_files, self.layout.tensor_prefix)
        names = list(stored.tensors)
        for pattern, ours in self.layout.other_names.items():
            names = [re.sub(pattern, ours, name) for name in names]
        if len(set(names)) < len(names):
            raise SpecdecError(f"{stored.name} holds a tensor under two names. Remove one of them.")
        return replace(stored, tensors=dict(zip(names, stored.tensors.values(), strict=True)))

    def has_architecture(self, architecture: str) -> bool:
        """Whether the config.json at `path` names it. No weight is fetched."""
        return read_architectures(self._find(self.path or "")) == [architecture]

    def given_vocabulary(self, target: Target) -> list[int] | None:
        """The ids that `draft_vocab` names."""
        if not self._first_ids:
            return self._vocabulary
        return sorted({*range(min(self._first_ids, target.vocab_size)), *target.end_tokens})

    def with_options(self, stored: Stored, target: Target, follows_text: bool) -> Stored:
        """The checkpoint, with any vocabulary that was given in place of its own."""
        vocabulary = self.given_vocabulary(target) or stored.vocabulary
        added = stored.text_vocab if self.text_vocab is None else self.text_vocab
        added = added if vocabulary and follows_text else 0
        return replace(stored, vocabulary=vocabulary, text_vocab=added)

    def load(
        self, stored: Stored, target: Target, drafter: Drafter, build: Callable[[Weights], None]
    ) -> None:
        """Hands `build` the tensors in their format. A calibrated one first runs the drafter."""

        def build_on(kernels: Kernels, converter: Converter) -> None:
            weights = StoredWeights(stored, target, converter, kernels)
            build(weights)
            weights.check_all_used()
            target.check_taps(drafter.taps)

        def build_uncalibrated(kernels: Kernels) -> None:
            build_on(kernels, Converter(self.converter.uncalibrated))

        self._target = None
        if self.converter.calibrates:
            kind = type(drafter).__qualname__
            key = [stored.identity, kind, self.weights, target.digest, target.weights]
            statistics = cached_statistics(
                key, lambda: measure_drafter(drafter, target, build_uncalibrated)
            )
            self.converter.calibrate(statistics.by_path(), f"{key} {statistics.digest}")
        build_on(target.kernels, self.converter)
        self.note_loaded(target)

    def check_untrained(self, output_dir: Path) -> None:
        """Refuses what training would otherwise ignore."""
        if self.path and Path(self.path).expanduser().resolve() != output_dir.resolve():
            raise SpecdecError(
                "Training starts from scratch. Leave drafter.path out, or give it as train.init."
            )
        if self.weights != "stored":
            raise SpecdecError(
                "drafter.weights is for loading. Use train.weights for what is saved."
            )

    def _find(self, path: PathName) -> PathName:
        """Resolves the bare name of a shipped drafter to its folder."""
        if os.path.exists(path):
            return path
        return next((folder for folder in self.layout.shipped if folder.name == path), path)
