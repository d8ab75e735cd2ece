"""Where a drafter's `build` gets its tensors: from a checkpoint, or from the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from specdec.kernels import Kernels, Matrix, Norm, Projection
from specdec.learned.head import Head
from specdec.learned.settings import Settings
from specdec.target import Tap, Target


class Weights(ABC):
    """Hands out tensors by name and shape. A checkpoint must have exactly those that are asked for.

    Arguments named `start` and `unit` only guide training.
    """

    def __init__(self, target: Target, kernels: Kernels, config: Settings) -> None:
        self.target, self.kernels, self.config = target, kernels, config
        # Turns the target's "final" tap into the basis that these weights read.
        self.read_final: Callable[[mx.array], mx.array] = lambda tap: tap

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the checkpoint holds this optional tensor."""

    @abstractmethod
    def skip(self, prefix: str) -> None:
        """Lets the checkpoint hold tensors under `prefix` that decoding has no use for."""

    @abstractmethod
    def array(self, name: str, *shape: int) -> mx.array:
        """A small tensor, which is never quantised. Training starts it at 0."""

    @abstractmethod
    def table(self, name: str, *shape: int) -> Matrix:
        """The tensor of exactly this name, for looking rows up or for experts. It starts at 0."""

    @abstractmethod
    def head(self, matrix: Matrix | None = None, ids: Sequence[int] | None = None) -> Head:
        """The target's head, or the drafter's `matrix` with a row for each of `ids`. Either is cut
        down to the draft vocabulary."""

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        start: float = 1.0,
        unit: mx.array | None = None,
        tensor: str = "weight",
    ) -> Matrix:
        """`name`.`tensor`, and `name`.bias if asked. Training starts it at `start` times the size
        that would keep its inputs' scale. A `unit` scales that, and every step."""
        matrix = self._matrix(f"{name}.{tensor}", outputs, inputs, start, unit)
        return replace(matrix, bias=self.array(f"{name}.bias", outputs)) if bias else matrix

    def projection(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, start: float = 1.0
    ) -> Projection:
        """A `matrix` as a function of (rows, inputs), with an optional residual to add."""
        return self.kernels.projection([self.matrix(name, outputs, inputs, bias=bias, start=start)])

    def tap_projection(
        self, name: str, outputs: int, taps: Sequence[Tap], *, start: float = 1.0, unit: float = 1.0
    ) -> Callable[[Mapping[Tap, mx.array]], mx.array]:
        """A `projection` of the taps side by side. It trains well whatever their scales."""
        project = self.projection(name, outputs, len(taps) * self.target.hidden_size, start=start)
        return lambda given: project(mx.concatenate([given[tap] for tap in taps], axis=1))

    def norm(
        self, name: str, size: int, eps: float, *, offset: float = 0.0, unit: mx.array | None = None
    ) -> Norm:
        """An RMSNorm whose gain is `name`.weight + `offset`. Training starts that at 1 `unit`."""
        gain = self.array(f"{name}.weight", size)
        return self.kernels.norm(gain + offset if offset else gain, eps)

    def tap_size(self, tap: Tap) -> mx.array:
        """In training, the root mean square of each of the tap's dimensions. Otherwise ones."""
        return mx.ones(self.target.hidden_size)

    def _matrix(
        self, name: str, outputs: int, inputs: int, start: float, unit: mx.array | None
    ) -> Matrix:
        return self.table(name, outputs, inputs)
