"""Kernels that note the size of every projection's inputs, whatever model is built on them."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.kernels import (
    Activation,
    Experts,
    Kernels,
    LayerFunction,
    LayerParts,
    Matrix,
    Mixture,
    MixtureParts,
    MixtureSpec,
    Norm,
    Projection,
)
from specdec.kernels.unfused import UnfusedMixture
from specdec.weights.statistics import Statistics

PRIOR_ROWS = 16  # smoothing for rare experts: each gets this many rows of the overall mean


class Squares:
    """Sums of squared inputs, kept apart for each expert."""

    def __init__(self, experts: int, inputs: int) -> None:
        self.sums, self.rows = mx.zeros((experts, inputs)), mx.zeros((experts, 1))

    def add(self, x: mx.array, experts: mx.array | None = None) -> None:
        squares = mx.square(x.astype(mx.float32))
        if experts is None:
            self.sums, self.rows = self.sums + squares.sum(axis=0), self.rows + len(x)
        else:
            self.sums, self.rows = self.sums.at[experts].add(squares), self.rows.at[experts].add(1)

    def means(self) -> mx.array:
        pooled = self.sums.sum(axis=0) / self.rows.sum()
        return (self.sums + PRIOR_ROWS * pooled) / (self.rows + PRIOR_ROWS)


class RecordedProjection:
    def __init__(self, projection: Projection, see: Callable[[mx.array], None]) -> None:
        self._projection, self._see = projection, see
        self.nbytes, self.lookup = projection.nbytes, projection.lookup

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        self._see(x)
        return self._projection(x, residual)


class Recorder:
    """Wraps a set of kernels. Build a model on `kernels`, run it, and then read `statistics`."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._squares = kernels, dict[str, Squares]()

    @property
    def kernels(self) -> Kernels:
        return cast(Kernels, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        paths = " ".join(dict.fromkeys(part.path for part in parts))
        kernels = self._kernels
        squares = self._squares.setdefault(paths, Squares(1, parts[0].inputs))
        return RecordedProjection(
            kernels.projection(parts, norm, gate),
            lambda x: squares.add(x if norm is None else kernels.rms_norm(x, norm)),
        )

    def experts(self, stacked: Matrix) -> Experts:
        squares = self._squares[stacked.path] = Squares(len(stacked.weight), stacked.inputs)
        run = self._kernels.experts(stacked)

        def recorded(x: mx.array, indices: mx.array, is_sorted: bool = False) -> mx.array:
            squares.add(x, indices)
            return run(x, indices, is_sorted)

        return recorded

    def mixture(self, spec: MixtureSpec) -> Mixture:
        return UnfusedMixture(self.kernels, spec)

    def fuse(self, parts: LayerParts | MixtureParts) -> LayerFunction:
        return parts.run

    def forget(self) -> None:
        for squares in self._squares.values():
            squares.sums, squares.rows = mx.zeros_like(squares.sums), mx.zeros_like(squares.rows)

    def settle(self) -> None:
        """Call it after each pass, or the sums' graph would hold every activation."""
        mx.eval([(squares.sums, squares.rows) for squares in self._squares.values()])

    def statistics(self, tokens: int) -> Statistics:
        """Leaves out any matrix that was never multiplied, such as an untied embedding."""
        used = {paths: s for paths, s in self._squares.items() if paths and s.rows.any()}
        means = {paths: squares.means().astype(mx.bfloat16) for paths, squares in used.items()}
        if bad := [paths for paths, x in means.items() if not mx.isfinite(x).all()]:
            raise SpecdecError(
                f"The inputs of {bad[0].split()[0]} overflowed during calibration. "
                "Check the weights, or use a format that is not calibrated."
            )
        return Statistics({p: x[0] if len(x) == 1 else x for p, x in means.items()}, tokens)
