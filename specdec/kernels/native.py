"""Our C++ primitives for the CPU. They compute in float32."""

import importlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.kernels.interface import (
    Activation,
    Attention,
    AttentionSpec,
    Filters,
    LayerFunction,
    LayerParts,
    Matrix,
    Norm,
    Projection,
    Span,
)
from specdec.kernels.unfused import UnfusedProjection

MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]


def load_extension() -> Any:
    """The compiled module. Raises ImportError, with the reason, if it cannot be used."""
    try:
        module = importlib.import_module("specdec.kernels._native")
    except ModuleNotFoundError:
        raise ImportError("they are built on Linux only, when specdec is installed") from None
    if module.mlx_version != MLX_VERSION:
        raise ImportError(
            f"they were built for MLX {module.mlx_version}, not {MLX_VERSION}; "
            f"pip install 'mlx[cpu]=={module.mlx_version}'"
        )
    return module


class NativeKernels:
    exact = True

    def __init__(self, isa: str, threads: int) -> None:
        self.name, self.threads = isa, threads
        self._module = load_extension()
        self._backend = self._module.backend(isa, threads)

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        if any(part.format != parts[0].format for part in parts):
            return UnfusedProjection(self, [self.projection([p]) for p in parts], norm, gate)
        return self._module.projection(
            self._backend,
            [self._matrix(part) for part in parts],
            gain=None if norm is None else norm.gain,
            eps=0.0 if norm is None else norm.eps,
            gate=self._module.Activation[gate or "none"],
        )

    def _matrix(self, m: Matrix) -> Any:
        if m.scales is not None and (m.mode != "affine" or m.bits not in (4, 8)):
            raise SpecdecError(
                f"The native kernels do not run {m.bits}-bit {m.mode} weights. "
                "Convert them on load with target.weights=q8, or use target.kernels=stock."
            )
        return self._module.Matrix(m.weight, m.scales, m.biases, m.bits, m.group_size, m.bias)

    def attention(self, spec: AttentionSpec) -> Attention:
        options = self._module.AttentionOptions()
        options.heads, options.kv_heads, options.dim = spec.heads, spec.kv_heads, spec.head_dim
        options.scale, options.window, options.half_cache = spec.scale, spec.window, spec.half_cache
        options.frequencies = spec.rope.frequencies
        options.rope_scale, options.interleaved = spec.rope.scale, spec.rope.interleaved
        return self._module.attention(self._backend, options)

    def fuse(self, parts: LayerParts) -> LayerFunction:
        if any(isinstance(part, UnfusedProjection) for part in parts):
            return parts.run
        return self._module.layer(*parts)

    def layout(self, spans: list[Span]) -> Any:
        return self._module.layout(spans)

    def norm(self, gain: mx.array, eps: float) -> Norm:
        gain = gain.astype(mx.float32)
        mx.eval(gain)
        return Norm(gain, eps)

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        return self._module.rms_norm(self._backend, x, norm.gain, norm.eps)

    def gate(self, activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
        return self._module.gate(self._backend, self._module.Activation[activation], gates, x)

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        return self._module.sample(self._backend, logits.astype(mx.float32), keys, *filters)
