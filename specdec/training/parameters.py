"""The tensors under training, handed to a drafter's `build` as a checkpoint's would be."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels import Matrix, Norm
from specdec.learned import Head, Settings, Weights
from specdec.target import Tap
from specdec.training.frozen import Frozen
from specdec.weights import Converter

MAX_PARAMETERS = 4_000_000_000
# A published drafter's copies of these stay frozen, as the target's do.
FIXED = ("embed_tokens.weight", "lm_head.weight", "d2t")


class Parameters(Weights):
    """Makes each value that `values` lacks, so the first `build` defines the model."""

    def __init__(
        self, frozen: Frozen, values: dict[str, mx.array], teacher: Head | None = None
    ) -> None:
        """`teacher` is the target's head for this step, if it has more than the vocabulary."""
        super().__init__(frozen.target, frozen.kernels, Settings("The recipe", frozen.config))
        self._frozen, self.values, self._teacher = frozen, values, teacher
        self.matrices: set[str] = set()
        self.scorable: Sequence[int] | None = None  # ids, if the drafter has a head of its own
        self._tables: set[str] = set()
        self._units: dict[str, mx.array] = {}  # a checkpoint holds value * unit

    def has(self, name: str) -> bool:
        return bool(self._frozen.init and self._frozen.init.has(name))

    def skip(self, prefix: str) -> None:
        if self._frozen.init:
            self._frozen.init.skip(prefix)

    def array(self, name: str, *shape: int) -> mx.array:
        return self._value(name, shape, lambda: 0.0)

    def table(self, name: str, *shape: int) -> Matrix:
        self._tables.add(name)
        return Matrix(self.array(name, *shape))

    def head(self, matrix: Matrix | None = None, ids: Sequence[int] | None = None) -> Head:
        if matrix is None:
            return self._teacher or self._frozen.head
        self.scorable = ids = ids or range(self.target.vocab_size)
        wanted = self._teacher.ids if self._teacher else self._frozen.vocabulary
        tokens = list(ids) if wanted is None else np.asarray(wanted).tolist()
        row_of = {token: row for row, token in enumerate(ids)}
        rows = [row_of[token] for token in tokens]
        return Head(
            self.target, self.kernels.projection([matrix.take(mx.array(rows))]), tokens, rows
        )

    def tap_projection(
        self, name: str, outputs: int, taps: Sequence[Tap], *, start: float = 1.0, unit: float = 1.0
    ) -> Callable[[Mapping[Tap, mx.array]], mx.array]:
        units = {tap: unit / self.tap_size(tap) for tap in taps}
        self._units[f"{name}.weight"] = mx.concatenate([units[tap] for tap in taps])
        project = super().tap_projection(name, outputs, taps, start=start)
        return lambda given: project({tap: given[tap] * unit for tap, unit in units.items()})

    def norm(
        self, name: str, size: int, eps: float, *, offset: float = 0.0, unit: mx.array | None = None
    ) -> Norm:
        gain = self._value(f"{name}.weight", (size,), lambda: 1.0 - offset)
        if unit is not None and not self._frozen.init:  # loaded gains are already to scale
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
        for name, value in (self.values | self._frozen.fixed).items():
            value = value * self._units[name] if name in self._units else value
            dtype = mx.float32 if weights == "f32" else mx.bfloat16
            tensors[name] = value.astype(dtype) if value.dtype == mx.float32 else value
            if name in self.matrices | self._tables:
                m, stem = converter.convert(Matrix(tensors[name])), name.removesuffix(".weight")
                if m.scales is not None and m.biases is not None:
                    tensors |= {name: m.weight, f"{stem}.scales": m.scales}
                    tensors[f"{stem}.biases"] = m.biases
            self._frozen.kernels.pause(tensors[name])
        mx.eval(tensors)
        return tensors

    def _matrix(
        self, name: str, outputs: int, inputs: int, start: float, unit: mx.array | None
    ) -> Matrix:
        def random() -> mx.array:
            generator = np.random.default_rng([self._frozen.seed, zlib.crc32(name.encode())])
            values = generator.standard_normal((outputs, inputs), np.float32)
            return mx.array(values) * (start * inputs**-0.5)

        self.matrices.add(name)
        if unit is not None:
            self._units[name] = unit
        value = self._value(name, (outputs, inputs), random)
        return Matrix(value if unit is None else value * unit)

    def _value(self, name: str, shape: Sequence[int], start: Callable[[], Any]) -> mx.array:
        init, fixed = self._frozen.init, self._frozen.fixed
        if init and name in FIXED:
            if name not in fixed:
                fixed[name] = init.dense(name, *shape)
            return fixed[name]
        if name not in self.values:
            if (
                math.prod(shape) + sum(value.size for value in self.values.values())
                > MAX_PARAMETERS
            ):
                raise SpecdecError(
                    f"The drafter would have over {MAX_PARAMETERS:,} parameters. "
                    "Make the sizes in drafter.recipe smaller."
                )
            first = init.dense(name, *shape) / self._units.get(name, 1.0) if init else start()
            self.values[name] = mx.full(shape, first, mx.float32)
        return self.values[name]


def scorable_among(scorable: Sequence[int] | None, ids: list[int] | None) -> list[int] | None:
    """The ids that a drafter's own head can score. For either, None is every token."""
    return ids if scorable is None else sorted(set(scorable).intersection(ids or scorable))
