"""The tensors under training, handed to a drafter's `build` as a checkpoint's would be."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels import Matrix, Norm
from specdec.kernels.gradients import StockGradients
from specdec.learned import Head, Settings, Weights
from specdec.learned.head import head_rows
from specdec.target import Tap, Target
from specdec.weights import Converter

MOST_PARAMETERS = 4_000_000_000


@dataclass
class Frozen:
    """All that a step needs and does not change."""

    target: Target
    kernels: StockGradients
    config: dict[str, Any]
    seed: int
    vocabulary: list[int] | None = None
    tap_sizes: Mapping[Tap, mx.array] = field(default_factory=dict)

    @cached_property
    def head(self) -> Head:
        """The target's, up to a shift of each row of logits, and conditioned for 8-bit products:
        a few dimensions of its input are far larger than the rest, so the matrix takes on half of
        their size."""
        ids = self.vocabulary
        rows = head_rows(self.target, ids or range(self.target.vocab_size))
        matrix = rows.weight.astype(mx.float32)
        share = mx.sqrt(self.tap_sizes.get("final", mx.array(1.0)))
        score = self.kernels.projection(
            [Matrix((matrix - matrix.mean(axis=0)) * share, bias=rows.bias)]
        )
        return Head(self.target, lambda x: score(x * (1 / share)), ids, ids)


class Parameters(Weights):
    """Makes each value that `values` lacks, so the first `build` defines the model."""

    def __init__(self, frozen: Frozen, values: dict[str, mx.array]) -> None:
        super().__init__(frozen.target, frozen.kernels, Settings("The recipe", frozen.config))
        self._frozen, self.values = frozen, values
        self.matrices: set[str] = set()
        self._tables: set[str] = set()
        self._units: dict[str, mx.array] = {}  # a checkpoint holds value * unit

    def has(self, name: str) -> bool:
        return False

    def skip(self, prefix: str) -> None:
        """There is no checkpoint, and so nothing to skip."""

    def array(self, name: str, *shape: int) -> mx.array:
        return self._value(name, shape, lambda: 0.0)

    def table(self, name: str, *shape: int) -> Matrix:
        self._tables.add(name)
        return Matrix(self.array(name, *shape))

    def head(self, own: Matrix | None = None, ids: Sequence[int] | None = None) -> Head:
        if own is not None:
            raise SpecdecError("Training keeps the target's head. Call weights.head() alone.")
        return self._frozen.head

    def tap_projection(
        self, name: str, outputs: int, taps: Sequence[Tap]
    ) -> Callable[[Mapping[Tap, mx.array]], mx.array]:
        units = {tap: 1 / self.tap_size(tap) for tap in taps}
        self._units[f"{name}.weight"] = mx.concatenate([units[tap] for tap in taps])
        project = super().tap_projection(name, outputs, taps)
        return lambda given: project({tap: given[tap] * unit for tap, unit in units.items()})

    def norm(
        self, name: str, size: int, eps: float, *, offset: float = 0.0, unit: mx.array | None = None
    ) -> Norm:
        gain = self._value(f"{name}.weight", (size,), lambda: 1.0 - offset)
        if unit is not None:
            self._units[f"{name}.weight"], gain = unit, gain * unit
        return Norm(gain + offset if offset else gain, eps)

    def tap_size(self, tap: Tap) -> mx.array:
        return self._frozen.tap_sizes.get(tap, super().tap_size(tap))

    def start_from(self, given: Mapping[str, mx.array | float]) -> None:
        for name, value in given.items():
            if name not in self.values:
                raise SpecdecError(f"starting_values names {name}, which `build` never asks for.")
            self.values[name] = mx.full(self.values[name].shape, value, mx.float32)

    def export(self, weights: str) -> dict[str, mx.array]:
        """A checkpoint's tensors. Quantised ones have MLX's layout."""
        converter, tensors = Converter(weights), {}
        for name, value in self.values.items():
            value = value * self._units[name] if name in self._units else value
            tensors[name] = value.astype(mx.float32 if weights == "f32" else mx.bfloat16)
            if name in self.matrices | self._tables:
                m, stem = converter.convert(Matrix(tensors[name])), name.removesuffix(".weight")
                if m.scales is not None and m.biases is not None:
                    tensors |= {name: m.weight, f"{stem}.scales": m.scales}
                    tensors[f"{stem}.biases"] = m.biases
        mx.eval(tensors)
        return tensors

    def _matrix(self, name: str, outputs: int, inputs: int, start: float) -> Matrix:
        def random() -> mx.array:
            generator = np.random.default_rng([self._frozen.seed, zlib.crc32(name.encode())])
            values = generator.standard_normal((outputs, inputs), np.float32)
            return mx.array(values) * (start * inputs**-0.5)

        self.matrices.add(name)
        return Matrix(self._value(name, (outputs, inputs), random))

    def _value(self, name: str, shape: Sequence[int], start: Callable[[], Any]) -> mx.array:
        if name not in self.values:
            if math.prod(shape) + sum(own.size for own in self.values.values()) > MOST_PARAMETERS:
                raise SpecdecError(
                    f"The drafter would have over {MOST_PARAMETERS:,} parameters. "
                    "Make the sizes in drafter.recipe smaller."
                )
            self.values[name] = mx.full(shape, start(), mx.float32)
        return self.values[name]
