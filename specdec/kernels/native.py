"""Our C++ primitives for the CPU. They compute in float32."""

import importlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels.interface import (
    Activation,
    Attention,
    AttentionSpec,
    DeltaSpec,
    Experts,
    Filters,
    LayerCache,
    LayerFunction,
    LayerParts,
    Layout,
    Matrix,
    Mixture,
    MixtureParts,
    MixtureSpec,
    Norm,
    Penalties,
    Projection,
    Span,
    run_in_turn,
)
from specdec.kernels.unfused import UnfusedMixture, UnfusedProjection, race_by_draws

MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]
# Keys the cached cost tables and schedules. Raise it when a change moves the kernels' speed.
KERNEL_VERSION = 8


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
    native = True
    takes_trees = True
    dtype: mx.Dtype | None = mx.float32

    def __init__(self, isa: str, threads: int) -> None:
        self.name, self.threads = isa, threads
        self.cpu_threads: int | None = threads
        self.module = load_extension()
        self.backend = self.module.backend(isa, threads)

    def expands(self, mode: str, of_experts: bool) -> bool:
        return False

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        if any(part.format != parts[0].format for part in parts):
            return UnfusedProjection(self, [self.projection([p]) for p in parts], norm, gate)
        return self.module.projection(
            self.backend,
            [self._matrix(part) for part in parts],
            gain=None if norm is None else norm.gain,
            eps=0.0 if norm is None else norm.eps,
            gate=self.module.Activation[gate or "none"],
        )

    def _matrix(self, m: Matrix) -> Any:
        if m.scales is not None and not self.module.has_codec(self.backend, m.mode, m.bits):
            raise SpecdecError(
                f"The native kernels do not run {m.bits}-bit {m.mode} weights. "
                "Convert them on load with target.weights=q8, or use target.kernels=stock."
            )
        return self.module.Matrix(
            m.weight,
            m.scales,
            m.biases,
            m.table,
            m.mode,
            m.bits,
            m.group_size,
            m.bias,
            m.byte_activations,
        )

    def encode(self, mode: str, bits: int, blocks: mx.array) -> mx.array:
        """From (blocks, 64) floats to their uint32 codes, for a format with a native encoder."""
        return self.module.encode(self.backend, mode, bits, blocks)

    def quantize(self, weight: mx.array, size: int, bits: int) -> list[mx.array]:
        """What `mx.quantize` gives on a CPU: codes, scales and biases."""
        groups = _as_groups(weight, size)
        grids = self.module.affine_grids(self.backend, groups, bits)
        return self._on_grids(weight, groups, grids, bits)

    def search_affine(self, weight: mx.array, shares: mx.array, bits: int) -> list[mx.array]:
        """As `quantize`, but minimises the squared error weighted by `shares` (groups, size)."""
        groups = _as_groups(weight, shares.shape[1])
        dropped = {mx.bfloat16: 16, mx.float16: 13}.get(weight.dtype, 0)
        grids = self.module.searched_grids(self.backend, groups, shares, bits, dropped)
        return self._on_grids(weight, groups, grids.astype(weight.dtype).astype(mx.float32), bits)

    def _on_grids(
        self, weight: mx.array, groups: mx.array, grids: mx.array, bits: int
    ) -> list[mx.array]:
        codes = self.module.affine_codes(self.backend, groups, grids, bits)
        parts = codes, grids[:, 0].astype(weight.dtype), grids[:, 1].astype(weight.dtype)
        return [part.reshape(*weight.shape[:-1], -1) for part in parts]

    def experts(self, stacked: Matrix) -> Experts:
        count = len(stacked.weight)
        run = self.module.experts([self.projection([stacked.take(i)]) for i in range(count)])
        return lambda x, indices, is_sorted=False: run(x, indices)  # it groups the rows itself

    def mixture(self, spec: MixtureSpec) -> Mixture:
        stacks, shared = (spec.gate, spec.up, spec.down), spec.shared
        mlps = [[stack.take(i) for stack in stacks] for i in range(len(spec.gate.weight))]
        mlps += [[shared.gate, shared.up, shared.down]] if shared else []
        if any(gate.format != up.format for gate, up, _ in mlps):
            return UnfusedMixture(self, spec)
        experts = [
            (self.projection([gate, up], spec.norm, "silu"), self.projection([down]))
            for gate, up, down in mlps
        ]
        router = self.projection([spec.router], spec.norm)
        scorer = self.projection([shared.scorer], spec.norm) if shared else None
        return self.module.mixture(router, experts, spec.chosen, spec.renormalises, scorer)

    def attention(
        self, spec: AttentionSpec, score_cap: float = 0.0, sinks: mx.array | None = None
    ) -> Attention:
        """The last two, Gemma 2's soft cap and gpt-oss's sinks, are for the generic path."""
        return self.module.attention(
            self.backend,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            dim=spec.head_dim,
            scale=spec.scale,
            frequencies=spec.rope.frequencies,
            axes=spec.rope.axes or [0] * len(spec.rope.frequencies),
            rope_scale=spec.rope.scale,
            interleaved=spec.rope.interleaved,
            window=spec.window,
            half_cache=spec.half_cache,
            cache_bits=spec.cache_bits,
            query_gain=_floats(spec.query_norm.gain) if spec.query_norm else [],
            key_gain=_floats(spec.key_norm.gain) if spec.key_norm else [],
            norm_values=spec.norm_values,
            eps=spec.eps,
            gated=spec.gated,
            shared=spec.shared,
            writes_only=spec.writes_only,
            bidirectional=spec.bidirectional,
            score_cap=score_cap,
            sinks=[] if sinks is None else _floats(sinks),
        )

    def delta_net(self, spec: DeltaSpec) -> Attention:
        return self.module.delta_net(
            self.backend,
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            convolution=_floats(spec.convolution.swapaxes(0, 1)),
            rates=np.exp(_floats(spec.a_log)).tolist(),
            step_biases=_floats(spec.dt_bias),
            gain=_floats(spec.norm.gain),
            eps=spec.norm.eps,
        )

    def fuse(self, parts: LayerParts | MixtureParts) -> LayerFunction:
        fusable = (self.module.Projection, self.module.Attention, self.module.Mixture)
        if all(isinstance(part, fusable) for part in parts):
            return self.module.layer(*parts)
        return parts.run

    def run_layers(
        self,
        layers: Sequence[LayerFunction],
        x: mx.array,
        layout: Layout,
        caches: Sequence[list[LayerCache]],
    ) -> mx.array:
        if layers and all(isinstance(layer, self.module.Layer) for layer in layers):
            return self.module.run_layers(layers, x, layout, caches)
        return run_in_turn(layers, x, layout, caches)

    def program(self, input_widths: Sequence[int]) -> Any:
        """An empty list of kernels, to run as one node. csrc/program.h has its steps."""
        return self.module.program(self.backend, input_widths)

    def lower(self, outputs: Sequence[mx.array]) -> None:
        """Puts our kernels in place of MLX's products and arithmetic, in these lazy arrays."""
        self.module.lower(self.backend, outputs)

    def depthwise(self, x: mx.array, weight: mx.array) -> mx.array:
        """`mx.conv1d` with a group for each channel, for a batch of one."""
        return self.module.depthwise(self.backend, x, weight)

    def scan(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        decays: mx.array,
        state: mx.array,
        betas: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        """The outputs and the new state of csrc/scan.h's recurrence, for a batch of one."""
        both = self.module.scan(self.backend, queries, keys, values, decays, state, betas)
        new_state, outputs = mx.split(both, [state.size])
        return outputs.reshape(values.shape), new_state.reshape(state.shape)

    def layout(self, spans: list[Span]) -> Layout:
        return self.module.layout(spans)

    def norm(self, gain: mx.array, eps: float) -> Norm:
        gain = gain.astype(mx.float32)
        mx.eval(gain)
        return Norm(gain, eps)

    def rms_norm(
        self, x: mx.array, norm: Norm, residual: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        return self.module.rms_norm(self.backend, x, norm.gain, norm.eps, residual, scale)

    def soft_cap(self, x: mx.array, cap: float) -> mx.array:
        return self.module.soft_cap(self.backend, x, cap)

    def gate(self, activation: Activation, gates: mx.array, x: mx.array) -> mx.array:
        return self.module.gate(self.backend, self.module.Activation[activation], gates, x)

    def convolve(self, x: mx.array, base: mx.array, delta: mx.array, slots: mx.array) -> mx.array:
        return self.module.convolve(self.backend, x, base, delta, slots, None)

    def softmax(self, logits: mx.array, scale: float = 1.0) -> mx.array:
        return self.module.softmax(self.backend, logits.astype(mx.float32), scale)

    def log_softmax(self, logits: mx.array) -> mx.array:
        return self.module.log_softmax(self.backend, logits.astype(mx.float32))

    def entropy(self, logits: mx.array) -> mx.array:
        return self.module.entropy(self.backend, logits.astype(mx.float32))

    def dot_rows(self, x: mx.array, table: mx.array) -> mx.array:
        return self.module.dot_rows(self.backend, x, table.astype(mx.float32))

    def overflowed(self, logits: mx.array) -> mx.array:
        return self.module.overflowed(self.backend, logits.astype(mx.float32))

    def top_k(self, logits: mx.array, k: int) -> mx.array:
        return self.module.top_k(self.backend, logits.astype(mx.float32), k)

    def penalise(
        self,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int] | mx.array,
        penalties: Penalties,
    ) -> mx.array:
        floats, drafted = logits.astype(mx.float32), mx.asarray(draft, mx.int32)
        return self.module.penalise(self.backend, floats, tokens, drafted, *penalties)

    def probs(self, logits: mx.array, filters: Filters) -> mx.array:
        return self.module.probs(self.backend, logits.astype(mx.float32), *filters)

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        return self.module.sample(self.backend, logits.astype(mx.float32), keys, *filters)

    def race(self, logits: mx.array, keys: list[int], filters: Filters, count: int) -> mx.array:
        if not filters.temperature or filters != Filters(filters.temperature):
            return race_by_draws(self, logits, keys, filters, count)
        floats = logits.astype(mx.float32)
        return self.module.race(self.backend, floats, keys, filters.temperature, count)


def _as_groups(weight: mx.array, size: int) -> mx.array:
    groups = weight.reshape(-1, size)
    return groups if groups.dtype == mx.bfloat16 else groups.astype(mx.float32)


def _floats(x: mx.array) -> list[float]:
    return np.asarray(x.astype(mx.float32)).ravel().tolist()
