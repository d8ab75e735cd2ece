"""The settings of a training run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specdec.errors import SpecdecError, check_integer, check_number
from specdec.learned.losses import Loss, find_loss
from specdec.speculation import MAX_WIDTH
from specdec.target import Tap

EXPORT_FORMATS = ("bf16", "f32", "q8", "q4")


@dataclass(frozen=True)
class TrainingOptions:
    """Described in docs/training.md."""

    init: str | None = None
    loss: str | Mapping[str, float] | Loss = "kl"
    answers: str | None = None
    tokens: int | None = None
    taps: Sequence[Tap] = ()
    held_out: int = 96
    vocabulary: int | None = 8192
    epochs: float = 2.0
    batch_tokens: int = 2048
    learning_rate: float = 0.005
    weight_decay: float = 0.2
    temperature: float = 1.0
    byte_products: bool = True
    weights: str = "bf16"
    width: int = 4
    evaluations: int = 4
    checkpoint_seconds: float = 120.0

    def __post_init__(self) -> None:
        find_loss(self.loss)
        if not isinstance(self.init, str | os.PathLike | None):
            raise SpecdecError("train.init must be a drafter's hub name or folder.")
        for name in ("held_out", "batch_tokens", "tokens", "vocabulary"):
            if getattr(self, name) is not None or name not in ("tokens", "vocabulary"):
                check_integer(f"train.{name}", getattr(self, name), 1)
        check_integer("train.evaluations", self.evaluations, 1, 1000)
        check_integer("train.width", self.width, 1, MAX_WIDTH)
        check_number("train.epochs", self.epochs, 1e-4, 1e4)
        check_number("train.learning_rate", self.learning_rate, 1e-9, 1)
        check_number("train.weight_decay", self.weight_decay, 0, 1)
        check_number("train.temperature", self.temperature, 0.01, 100)
        check_number("train.checkpoint_seconds", self.checkpoint_seconds, 0, 1e9)
        if not isinstance(self.taps, list | tuple):
            raise SpecdecError("train.taps must be a list, as in train.taps=[2,final].")
        if not isinstance(self.byte_products, bool):
            raise SpecdecError("train.byte_products must be true or false.")
        if self.weights not in EXPORT_FORMATS:
            choices = ", ".join(EXPORT_FORMATS)
            raise SpecdecError(f"Unknown train.weights {self.weights!r}. Choose from: {choices}.")
