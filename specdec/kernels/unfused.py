"""A projection built from separate operators."""

from collections.abc import Sequence

import mlx.core as mx

from specdec.kernels.interface import Activation, Kernels, Norm, Projection


class UnfusedProjection:
    """Serves stock MLX, and native parts whose formats differ and so cannot be stacked.

    With a gate, one part holds both halves.
    """

    def __init__(
        self,
        kernels: Kernels,
        parts: Sequence[Projection],
        norm: Norm | None,
        gate: Activation | None,
    ) -> None:
        self._kernels, self._parts, self._norm, self._gate = kernels, parts, norm, gate

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        if self._norm is not None:
            x = self._kernels.rms_norm(x, self._norm)
        outputs = [part(x) for part in self._parts]
        if self._gate is not None:
            halves = mx.split(outputs[0], 2, axis=-1) if len(outputs) == 1 else outputs
            y = self._kernels.gate(self._gate, *halves)
        else:
            y = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=-1)
        return y if residual is None else residual + y

    def lookup(self, ids: mx.array) -> mx.array:
        (table,) = self._parts
        return table.lookup(ids)
