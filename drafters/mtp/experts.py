"""The feed-forward half of an MTP head whose target is a mixture of experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from specdec.learned import LayerSpec, Mlp, Settings, Weights, route

Experts = Callable[[mx.array, mx.array], mx.array]  # (rows, an expert for each) -> rows


class MixtureOfExperts:
    """Each row goes to its best few experts, and through a gate to one that all rows share."""

    def __init__(self, weights: Weights, name: str, spec: LayerSpec, config: Settings) -> None:
        mlp, hidden = f"{name}.mlp", spec.hidden
        self._kernels = weights.kernels
        self._norm = spec.norm(weights, f"{name}.post_attention_layernorm")
        count, size = config.integer("num_experts"), config.integer("moe_intermediate_size")
        self._chosen = config.integer("num_experts_per_tok", high=count)
        self._renormalises = config.flag("norm_topk_prob", True)
        self._router = weights.projection(f"{mlp}.gate", count, hidden)
        self._gate_up, self._down = _read_experts(weights, mlp, count, size, hidden)
        shared_size = config.integer("shared_expert_intermediate_size")
        self._shared = Mlp(weights, name, spec, shared_size, norm=False, name="mlp.shared_expert")
        self._shared_gate = weights.projection(f"{mlp}.shared_expert_gate", 1, hidden)

    def __call__(self, x: mx.array, residual: mx.array) -> mx.array:
        kernels = self._kernels
        normed = kernels.rms_norm(x, self._norm)
        chosen, shares = route(kernels, self._router(normed), self._chosen, self._renormalises)
        rows, experts = mx.repeat(normed, self._chosen, axis=0), chosen.flatten()
        gates, values = mx.split(self._gate_up(rows, experts), 2, axis=1)
        routed = self._down(kernels.gate("silu", gates, values), experts).reshape(*chosen.shape, -1)
        shared = self._shared(normed) * mx.sigmoid(self._shared_gate(normed))
        return residual + (routed * shares[..., None].astype(x.dtype)).sum(axis=1) + shared


def _read_experts(
    weights: Weights, mlp: str, count: int, size: int, hidden: int
) -> tuple[Experts, Experts]:
    """From Qwen's fused tensors, MLX's stacked ones, or a tensor for each expert."""
    experts = weights.kernels.experts
    if weights.has(f"{mlp}.experts.gate_up_proj"):
        return (
            experts(weights.table(f"{mlp}.experts.gate_up_proj", count, 2 * size, hidden)),
            experts(weights.table(f"{mlp}.experts.down_proj", count, hidden, size)),
        )

    def read(part: str, *shape: int) -> Experts:
        if not weights.has(f"{mlp}.experts.0.{part}.weight"):
            return experts(weights.table(f"{mlp}.switch_mlp.{part}.weight", count, *shape))
        each = [weights.matrix(f"{mlp}.experts.{i}.{part}", *shape) for i in range(count)]
        fields: dict[str, Any] = {
            name: mx.stack([getattr(matrix, name) for matrix in each])
            for name in ("weight", "scales", "biases", "table")
            if getattr(each[0], name) is not None
        }
        return experts(replace(each[0], **fields))

    gate, up = read("gate_proj", size, hidden), read("up_proj", size, hidden)

    def gate_up(rows: mx.array, chosen: mx.array) -> mx.array:
        return mx.concatenate([gate(rows, chosen), up(rows, chosen)], axis=1)

    return gate_up, read("down_proj", hidden, size)
