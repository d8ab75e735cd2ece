"""A drafter with weights, which can be loaded and perhaps trained."""

import os
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import mlx.core as mx

from specdec.calibration import cached_statistics, measure_drafter
from specdec.errors import SpecdecError, check_integer
from specdec.kernels import Kernels
from specdec.learned.batch import Batch
from specdec.learned.head import TOP_CHOICES, Head
from specdec.learned.loading import StoredWeights
from specdec.learned.stored import (
    MAX_TEXT_VOCAB,
    TEXT_VOCAB,
    Stored,
    read_architectures,
    read_json,
    read_stored,
    read_vocabulary,
    stamp_fits,
)
from specdec.learned.weights import Weights
from specdec.speculation import Drafter
from specdec.speculation.protocols import optional
from specdec.store.sources import short_hash
from specdec.target import Target
from specdec.weights import Converter

PathName = str | os.PathLike[str]
Model = TypeVar("Model")  # what `build` returns


class LearnedDrafter(Drafter, Generic[Model]):
    """Write `build`, and `loss` to make it trainable. `attach` leaves the result in `self.model`.

    Args:
        path: a hub name, a folder or a safetensors file.
        weights: `stored`, or a format to convert to on load, as for a target.
        draft_vocab: a file to use in place of the drafter's own draft_vocab.json, or a number of
            ids from the first, which in most tokenizers are the commonest.
        text_vocab: the most tokens that a sequence adds to the draft vocabulary.
    """

    tensor_files: tuple[str, ...] = ("model.safetensors",)  # looked for first; training writes [0]
    tensor_prefix = ""  # set if its tensors can lie among a whole model's
    other_names: ClassVar[Mapping[str, str]] = {}  # {a pattern in published names: ours for it}
    shipped: tuple[Path, ...] = ()  # trained folders, of which one that fits serves as `path`
    follows_text = False  # set it if each sequence drafts with `Head.for_sequence`
    model: Model  # once attached
    checkpoint_digest = ""  # likewise

    def __init__(
        self,
        path: PathName | None = None,
        weights: str = "stored",
        draft_vocab: PathName | int | None = None,
        text_vocab: int | None = None,
    ) -> None:
        self.path, self.weights, self._converter = path, weights, Converter(weights)
        self.vocabulary: list[int] | None = None
        self.text_vocab, self._first_ids = text_vocab, 0
        if text_vocab is not None:
            check_integer("drafter.text_vocab", text_vocab, 0, MAX_TEXT_VOCAB)
        if str(draft_vocab).lstrip("-").isdecimal() and not os.path.exists(str(draft_vocab)):
            self._first_ids = int(str(draft_vocab))
            check_integer("drafter.draft_vocab", self._first_ids, 1)
            self.text_vocab = TEXT_VOCAB if text_vocab is None else text_vocab
        elif draft_vocab is not None:
            self.vocabulary, listed = read_vocabulary(Path(str(draft_vocab)).expanduser())
            self.text_vocab = listed if text_vocab is None else text_vocab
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

    @optional
    def loss(self, model: Model, batch: Batch) -> mx.array:
        """A scalar for training to lower."""
        raise NotImplementedError

    @optional
    def export(self, target: Target, tensors: dict[str, mx.array]) -> dict[str, Any]:
        """Its own keys of a config in speculators' layout, with `speculative_tokens`. It may
        change `tensors` to fit."""
        raise no_layout(self)

    def check_untrained(self, output_dir: Path) -> None:
        """Refuses what training would otherwise ignore."""
        if type(self).loss is LearnedDrafter.loss:
            raise no_loss(self)
        if self.path and Path(self.path).expanduser().resolve() != output_dir.resolve():
            raise SpecdecError(
                "Training starts from scratch. Leave drafter.path out, or give it as train.init."
            )
        if self.weights != "stored":
            raise SpecdecError(
                "drafter.weights is for loading. Use train.weights for what is saved."
            )

    @property
    def recipe_name(self) -> str:
        """Its name in a training record, which training must not change."""
        return self.name

    @property
    def cost_key(self) -> str:
        return f"{self.name}, {self._key}"

    def attach(self, target: Target) -> None:
        if self._target is not target:
            self.attach_stored(self.read(target), target)

    def read(self, target: Target, path: PathName | None = None) -> Stored:
        """The checkpoint at `path`, by default its own."""
        path = self.path if path is None else path
        path = self._default_path(target) if path is None else self._find(path)
        stored = read_stored(path, self.tensor_files, self.tensor_prefix)
        names = list(stored.tensors)
        for pattern, ours in self.other_names.items():
            names = [re.sub(pattern, ours, name) for name in names]
        if len(set(names)) < len(names):
            raise SpecdecError(f"{stored.name} holds a tensor under two names. Remove one of them.")
        return replace(stored, tensors=dict(zip(names, stored.tensors.values(), strict=True)))

    def names_checkpoint(self, architecture: str) -> bool:
        """Whether the config.json at `path` is of that architecture. No weight is fetched."""
        return read_architectures(self._find(self.path or "")) == [architecture]

    def in_vocabulary(self, state: Any, token: int) -> bool | None:
        if not isinstance(head := getattr(state, "head", None), Head) or head.ids is None:
            return None
        head.catch_up()
        return bool(mx.any(head.ids == token))

    def given_vocabulary(self, target: Target) -> list[int] | None:
        """What `draft_vocab` names."""
        first = sorted({*range(min(self._first_ids, target.vocab_size)), *target.end_tokens})
        return first if self._first_ids else self.vocabulary

    def set_path(self, path: PathName) -> None:
        """Makes the next `attach` read this checkpoint, even if it is the same path as before."""
        self.path, self._target = path, None

    def attach_stored(self, stored: Stored, target: Target) -> None:
        """As `attach`, with tensors that are in memory: read from `path`, or under training."""
        stored = self.with_options(stored, target)
        self._target = None
        self.note_vocabulary(stored)
        if self._converter.calibrates:
            self._calibrate(stored, target, self.checkpoint_digest)
        self._build(stored, target, self._converter, target.kernels)
        self.expanded = self._converter.is_expanded_on(target.kernels)
        self._target, self._key = target, f"{self.weights}, {stored.scores}, {stored.revision}"

    def note_vocabulary(self, stored: Stored) -> None:
        """Sets `checkpoint_digest` and `top_choices` for the checkpoint in use."""
        follows = [stored.text_vocab] if stored.text_vocab else []
        if stored.digest or stored.vocabulary:
            self.checkpoint_digest = short_hash([stored.digest, stored.vocabulary, *follows])
        self.top_choices = TOP_CHOICES if follows else 0

    def with_options(self, stored: Stored, target: Target) -> Stored:
        """With the vocabulary that this drafter was given, if any."""
        vocabulary = self.given_vocabulary(target) or stored.vocabulary
        added = stored.text_vocab if self.text_vocab is None else self.text_vocab
        added = added if vocabulary and self.follows_text else 0
        return replace(stored, vocabulary=vocabulary, text_vocab=added)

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

    def _find(self, path: PathName) -> PathName:
        """Resolves the bare name of a shipped drafter to its folder."""
        named = (own for own in self.shipped if own.name == path and not os.path.exists(path))
        return next(named, path)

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


def no_loss(drafter: object) -> SpecdecError:
    return SpecdecError(
        f"The drafter {getattr(drafter, 'name', drafter)} defines no loss to train with. Use "
        "drafter=mtp, eagle3, dflash, dflash2, dspark or model, or a LearnedDrafter of your own."
    )


def no_layout(drafter: object) -> SpecdecError:
    return SpecdecError(
        f"speculators has no layout for the drafter {getattr(drafter, 'name', drafter)}. "
        "Export one that is a dflash, dflash2, dspark or eagle3."
    )
