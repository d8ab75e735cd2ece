"""Goes on training a loaded drafter, a step at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels.gradients import with_gradients
from specdec.learned import Example, LearnedDrafter
from specdec.learned.drafter import as_trainable
from specdec.learned.loading import StoredWeights
from specdec.learned.stored import VOCABULARY, Stored, target_fingerprint
from specdec.options.option import check_values
from specdec.options.schema import TrainConfig
from specdec.store.job import hold
from specdec.store.kinds import FINE_TUNED
from specdec.store.record import RecordFolder
from specdec.store.sources import short_hash
from specdec.system.memory import reusing_memory
from specdec.target import Target
from specdec.training.corpus import tap_sizes
from specdec.training.frozen import Frozen
from specdec.training.parameters import Parameters, scorable_among
from specdec.training.student import Student

# The taps' sizes on this text set the units in which the parameters are trained.
SAMPLE = (
    "The ferry leaves at 7:45, so pack tonight. Each of the 12 crates weighs 30 kg, which makes "
    "360 kg in all. If the wind turns, we will wait in the harbour and read. Why is the sea salty? "
    "Rivers carry minerals down from the hills, and only the water evaporates."
)
OUTLIERS = 4  # a text's first rows


class FineTuner:
    """Trains the drafter's checkpoint with the model and the loss that `specdec train` uses.

    `step` changes only the tuner's `parameters`. The drafter drafts with them after `apply`.
    The other arguments are the `train.` options of those names.
    """

    def __init__(
        self,
        drafter: LearnedDrafter,
        target: Target,
        *,
        learning_rate: float = 0.002,
        loss: Any = "kl",
        temperature: float = 1.0,
        seed: int = 0,
    ) -> None:
        drafter = as_trainable(drafter)
        self._drafter, self._target, self._seed = drafter, target, seed
        loader = drafter.loader
        self._first = first = loader.with_options(
            loader.open(target, drafter.name), target, drafter.follows_text
        )
        first.check_trainable()
        if not first.tensors:
            raise SpecdecError(f"{drafter.name} has no trained tensors. Run `specdec train` first.")
        self._options = TrainConfig(
            loss=loss,
            learning_rate=learning_rate,
            weight_decay=0.0,  # a decay would wear away what it knew
            temperature=temperature,
            weights=_format_of(first),
        )
        check_values(self._options)
        drafter.attach(target)
        self.taps = tuple(dict.fromkeys([*drafter.taps, "final"]))  # that an example needs
        frozen = self._freeze()
        self._kernels = frozen.kernels
        self._student = Student(drafter, frozen, self._options, first.text_vocab)
        mx.eval(self._student.arrays, frozen.head(mx.zeros((1, target.hidden_size))))
        self.losses: list[float] = []  # one for each step so far
        self.applied = 0  # the steps that the drafter has been given
        self._applied_digest = first.digest

    @property
    def parameters(self) -> dict[str, mx.array]:
        """The parameters by name. Some have their own units, so use `save` for a checkpoint."""
        return self._student.parameters.values

    def step(self, examples: Sequence[Example]) -> float:
        """One update of the parameters. Returns the loss before it."""
        examples = [example for example in examples if example.anchors]
        if not examples or any(set(self.taps) - example.taps.keys() for example in examples):
            raise SpecdecError(
                f"A step needs answers of two or more tokens, with the taps {list(self.taps)}."
            )
        examples = [
            replace(e, taps={tap: e.taps[tap].astype(mx.float32) for tap in self.taps})
            for e in examples
        ]
        step = len(self.losses)
        with reusing_memory():
            random = np.random.default_rng([self._seed, step])
            loss, gradients, _ = self._student.gradients(examples, examples, random=random)
            if not math.isfinite(float(loss)):
                raise SpecdecError(f"The loss is {loss.item()}. Lower the learning rate.")
            self._student.update(gradients, step, self._options.learning_rate)
        self.losses.append(float(loss))
        return float(loss)

    def apply(self) -> None:
        """Gives the drafter the parameters as they stand. Call it between sequences."""
        if self._applied_digest != self._digest:
            self._drafter.attach_stored(self._stored(), self._target)
        self.applied, self._applied_digest = len(self.losses), self._digest

    def save(self, output_dir: str | os.PathLike[str]) -> None:
        """Writes a drafter that loads, exports and fine-tunes as one from `specdec train` does."""
        path, tensor_file = Path(output_dir).expanduser(), self._drafter.tensor_files[0]
        results = (tensor_file, "config.json", VOCABULARY)
        kind = replace(FINE_TUNED, files=(*FINE_TUNED.files, *results), results=results)
        with hold(folder := RecordFolder(kind, path, "losses")):
            folder.claim({"init": self._first.digest, "losses": self.losses})
            self._stored().save(path, tensor_file)
            folder.finish()

    @contextmanager
    def pausing(self, pause: Callable[[], None]) -> Iterator[None]:
        """Calls `pause` after each small piece of work in the block. If that raises, the `step` or
        `apply` that it stops has changed nothing."""

        def after(*arrays: mx.array) -> None:
            mx.eval(arrays)
            pause()

        usual, self._kernels.pause = self._kernels.pause, after
        try:
            yield
        finally:
            self._kernels.pause = usual

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": self._student.arrays, "losses": list(self.losses)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Also applies the parameters."""
        self._student.arrays, self.losses = saved["arrays"], saved["losses"]
        self.apply()

    @property
    def _digest(self) -> str:
        return short_hash([self._first.digest, self.losses]) if self.losses else self._first.digest

    def _stored(self) -> Stored:
        if not self.losses:
            return self._first
        # The revision keys the cost table, and a step changes no cost.
        return replace(self._student.stored(self._digest), revision=self._first.revision)

    def _freeze(self) -> Frozen:
        target, first = self._target, self._first
        kernels = with_gradients(target.kernels)
        tokens = target.tokenizer.encode(SAMPLE)[: target.context_length - 1]
        taps = target.prefill(target.new_cache(), tokens, self.taps).taps
        sizes = tap_sizes([Example([*tokens, 0], OUTLIERS + 1, taps)])
        config = first.config | {"specdec": target_fingerprint(target)}
        init = StoredWeights(first, target, kernels=kernels)
        frozen = Frozen(target, kernels, config, self._seed, None, sizes, init)
        self._drafter.build(parameters := Parameters(frozen, {}))
        return replace(frozen, vocabulary=scorable_among(parameters.scorable, first.vocabulary))


def _format_of(stored: Stored) -> str:
    """The `train.weights` nearest to a checkpoint's own, so that a draft costs what it did."""
    if any(name.endswith(".scales") for name in stored.tensors):
        return "q4" if (stored.config.get("quantization") or {}).get("bits", 8) <= 4 else "q8"
    return "f32" if stored.is_float32 else "bf16"
